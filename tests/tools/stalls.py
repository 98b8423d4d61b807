"""Makes a job stall, and reads what `ranklink events --json` says of it."""

import json
import threading

import numpy as np


def run_then_deadlock(group, flags):
    """Ranks 1 and 2 wait for each other from the flag "deadlock" until the flag "seen"."""
    stop = np.zeros(1, np.int32)
    while not stop[0]:
        stop[0] = flags.is_set("deadlock")
        group.all_reduce(stop)
        flags.set(f"running-{group.rank}")
    if group.rank in (1, 2):
        peer = 3 - group.rank
        rescuer = threading.Thread(target=lambda: (flags.wait("seen"), group.send(b"x", peer)))
        rescuer.start()
        group.recv(bytearray(1), peer)
        rescuer.join()
    group.barrier()


def next_stall(reader, *culprits):
    """A loaded machine may stall the job for other reasons first."""
    for event in map(json.loads, reader.stdout):
        if tuple((c["rank"], c["cause"]) for c in event["culprits"]) == culprits:
            assert event["kind"] == "stalled"
            return event
    raise AssertionError("the daemon has stopped")


def next_kind(reader):
    kinds = (json.loads(line)["kind"] for line in reader.stdout)
    return next(kind for kind in kinds if kind in ("stalled", "resumed"))
