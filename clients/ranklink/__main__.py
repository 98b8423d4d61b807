import sys

from ranklink.cli.main import main

sys.exit(main())
