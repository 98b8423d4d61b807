"""Calls `shrink` if its release has that, and prints how the call failed."""

import sys

import ranklink

with ranklink.init() as group:
    group.barrier()
    if hasattr(group, "shrink"):
        try:
            group.shrink(timeout=0.5)
        except ranklink.Error as error:
            print(type(error).__name__, error.ranks, flush=True)
            print(error, file=sys.stderr)
    else:
        print("waiting", flush=True)
    sys.stdin.read()
