"""The child process in which the daemon parses a large table.

Standard input is the topology file, whose size is the argument, followed by the table. Standard
output is the pickled RankTable or Error.
"""

import gc
import mmap
import os
import pickle
import resource
import sys

from ranklink.errors import Error
from ranklinkd.topology import RankTable, read_table

# Twice what the largest real table takes. A file of tiny values could take far more.
_MAX_MEMORY = 4 << 30


def main() -> None:
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    # Millions of objects all live until the exit, so collecting would only double the time.
    gc.disable()
    files = memoryview(mmap.mmap(sys.stdin.fileno(), 0, prot=mmap.PROT_READ))
    split = int(sys.argv[1])
    outcome: RankTable | Error
    try:
        outcome = read_table(files[split:], files[:split])
    except Error as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)
    sys.stdout.flush()
    os._exit(0)  # Freeing the objects one by one would keep the daemon waiting.


if __name__ == "__main__":
    main()
