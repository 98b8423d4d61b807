"""What real launchers run: joins with no arguments, and notes whom it met in a directory."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np

import ranklink

directory, label = Path(sys.argv[1]), sys.argv[2]
# Test hosts share a file system, so each finds its daemon by its network namespace.
os.environ["RANKLINK_RUN_DIR"] = str(directory / str(Path("/proc/self/ns/net").stat().st_ino))
starts = directory / f"{label}-started-{os.environ.get('RANK')}"
attempt = int(starts.exists())
if label == "restart":
    starts.touch()

with ranklink.init() as group:
    mine, theirs = np.array([group.rank, attempt]), np.zeros(2, int)
    if group.size > 1:
        sending = group.isend(mine, (group.rank + 1) % group.size)
        group.recv(theirs, (group.rank - 1) % group.size)
        sending.wait()
    report = {"job": group.name, "size": group.size, "met": theirs.tolist()}
    (directory / f"{label}-{attempt}-{group.rank}.json").write_text(json.dumps(report))
    group.barrier()
    if label == "restart" and attempt == 0:
        # The other ranks stay healthy, so that their agent counts no restart of its own.
        if group.rank == 0:
            os._exit(1)
        signal.pause()
