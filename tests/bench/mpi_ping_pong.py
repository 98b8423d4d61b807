"""Open MPI's side of compare_mpi.py, timed as `ranklink bench` times ranklink."""

import json
import statistics
import sys
import time

import numpy as np
from mpi4py import MPI

BATCHES = 5
world = MPI.COMM_WORLD


def timed(data, inbox, repeats):
    send, recv, peer = world.Send, world.Recv, 1 - world.rank
    world.Barrier()
    started = time.perf_counter()
    if peer:
        for _ in range(repeats):
            send(data, peer)
            recv(inbox, peer)
    else:
        for _ in range(repeats):
            recv(inbox, peer)
            send(data, peer)
    return world.bcast(time.perf_counter() - started)


def pattern(rank, nbytes):
    return np.random.default_rng(rank).integers(256, size=nbytes, dtype=np.uint8)


def microseconds(nbytes, seconds):
    data, inbox = pattern(world.rank, nbytes), np.empty(nbytes, np.uint8)
    inbox[:] = 0
    timed(data, inbox, 1)
    repeats = 1
    while timed(data, inbox, repeats) < seconds / BATCHES / 2:
        repeats *= 2
    each = statistics.median(timed(data, inbox, repeats) for _ in range(BATCHES)) / (2 * repeats)
    assert np.array_equal(inbox, pattern(1 - world.rank, nbytes))
    return each * 1e6


results = [microseconds(int(nbytes), float(sys.argv[1])) for nbytes in sys.argv[2:]]
if world.rank == 0:
    print(json.dumps(results))
