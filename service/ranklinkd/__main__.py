import sys

from ranklinkd.main import main

sys.exit(main())
