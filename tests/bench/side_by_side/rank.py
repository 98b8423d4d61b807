"""One rank of one library, in that library's environment: rank.py ADAPTER SOCKET

It sleeps until it is given a cell, so that all libraries can be up at once and take turns.
"""

import importlib
import os
import statistics
import sys
import time
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from multiprocessing.connection import Client
from operator import itemgetter

import numpy as np

from tests.bench.side_by_side.cells import BLOCKS, COLLECTIVES, IN_PLACE

BATCHES = 3


def pattern(seed, nbytes):
    return np.resize(np.random.default_rng(seed).integers(1, 256, 10_007, np.uint8), nbytes)


def filled(values):
    """As users get it: NumPy asks for huge pages for a large array that it has allocated."""
    array = np.empty_like(values)
    array[:] = values
    return array


@contextmanager
def ping_pong(library, cell):
    """Between the ranks of each pair, all at once."""
    data, inbox = filled(pattern(library.rank, cell.nbytes)), np.full(cell.nbytes, 0, np.uint8)
    yield library.ping_pong(data, inbox), 2
    assert np.array_equal(inbox, pattern(library.rank ^ 1, cell.nbytes))


@contextmanager
def put(library, cell):
    """Rank 0 writes to rank 1. A batch goes to every other block, in a random order."""
    blocks = BLOCKS if cell.work == "put_batch" else 1
    order = np.random.default_rng(0).permutation(blocks)
    stride = cell.nbytes * (2 if blocks > 1 else 1)
    data = filled(pattern(0, blocks * cell.nbytes))
    with library.put(cell.memory, blocks * stride, data, order * stride) as (target, run):
        target[:] = 0
        yield run, 1
        landed = target.reshape(blocks, stride)[order, : cell.nbytes]
        assert library.rank == 0 or np.array_equal(landed.ravel(), data)


@contextmanager
def collective(library, cell):
    """The root moves on with each call."""
    rank, size, work = library.rank, library.size, cell.work
    whole = np.full(cell.nbytes // 4, 0, np.float32)
    part = np.full(whole.size // (1 if work == "all_to_all" else size), 0, np.float32)
    out, data = (part, whole) if work in ("reduce_scatter", "scatter") else (whole, part)
    run = library.collective(work, out, data)
    yield lambda repeats: run(islice(cycle(range(size)), repeats)), 1
    # Sums that are repeated in place would overflow, so only this last call has real data.
    given, root = out if work in IN_PLACE else data, size - 1
    given[:] = pattern(rank, given.size)
    run([root])
    if work != "barrier" and (rank == root or work not in ("reduce", "gather")):
        inputs = [pattern(each, given.size).astype(np.float32) for each in range(size)]
        assert np.array_equal(out, expected(work, inputs, rank, root)), cell


def expected(work, inputs, rank, root):
    match work:
        case "all_reduce" | "reduce":
            return sum(inputs)
        case "broadcast":
            return inputs[root]
        case "all_gather" | "gather":
            return np.concatenate(inputs)
    blocks = [np.split(each, len(inputs))[rank] for each in inputs]
    return {"reduce_scatter": sum, "scatter": itemgetter(root)}.get(work, np.concatenate)(blocks)


WORK = {"ping-pong": ping_pong, "put": put, "put_batch": put}
WORK |= dict.fromkeys(COLLECTIVES, collective)


def seconds(library, run, repeats):
    """The first batch only warms up. One is enough if a single transfer fills it."""
    times = []
    for count in (max(repeats // 4, 1), *[repeats] * min(repeats, BATCHES)):
        library.barrier()
        started = time.perf_counter()
        run(count)
        times.append(time.perf_counter() - started)
    library.barrier()
    return statistics.median(times[1:]) / repeats


def main(adapter, address):
    library = importlib.import_module(f"{__package__}.with_{adapter}").Library()
    with Client(address) as conductor, suppress(EOFError):
        while cell := conductor.recv():
            with WORK[cell.work](library, cell) as (run, transfers):
                conductor.send("ready")
                while repeats := conductor.recv():
                    conductor.send(seconds(library, run, repeats) / transfers)
            conductor.send("checked")
    library.close()
    if adapter == "nixl":
        # It crashes at the interpreter's exit.
        os._exit(0)


main(*sys.argv[1:])
