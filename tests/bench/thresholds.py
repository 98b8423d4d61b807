"""Times a collective on both sides of each threshold in collectives/thresholds.py.

Run it as `ranklink run -n RANKS -- python -m tests.bench.thresholds`.
With RANKLINK_TRANSPORT=tcp it times messages, and otherwise the segment.
"""

import os
import statistics
import time
from unittest import mock

import numpy as np

import ranklink
from ranklink.collectives import thresholds

KIB, MIB = 1 << 10, 1 << 20
ROUNDS, BATCH_SECONDS = 7, 0.02
SIZES = [4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB]
NEVER_OR_ALWAYS = (0, 1 << 30)


def segment_cases(size):
    """Each is a threshold, its values, the call and the buffer's sizes."""
    yield "UNSLICED_IN_SEGMENT", NEVER_OR_ALWAYS, lambda g, b: g.all_reduce(b), SIZES
    sizes = [MIB, 4 * MIB, 16 * MIB]
    yield (
        "SCATTER_IN_SEGMENT",
        NEVER_OR_ALWAYS,
        lambda g, b: g.scatter(np.split(b, size)[g.rank], b, 0),
        sizes,
    )


def message_cases(size):
    small = "ONE_SHOT" if size <= thresholds.ONE_SHOT_MEMBERS else "HUB"
    yield small, NEVER_OR_ALWAYS, lambda g, b: g.all_reduce(b, algorithm="mesh"), SIZES
    if size > 2:
        yield "TREE_ALL_REDUCE", NEVER_OR_ALWAYS, lambda g, b: g.all_reduce(b, "sum", "nhr"), SIZES
        yield "TREE_ROOTED", NEVER_OR_ALWAYS, lambda g, b: g.broadcast(b, 0, "nhr"), SIZES
    lengths = (64 * KIB, 256 * KIB, 512 * KIB, 2 * MIB)
    yield "MESSAGE", lengths, lambda g, b: g.all_reduce(b), [16 * MIB]


def seconds(group, call, buffer, repeats):
    """At the slowest rank."""
    group.barrier()
    started = time.perf_counter()
    for _ in range(repeats):
        call(group, buffer)
    group.all_reduce(took := np.array([(time.perf_counter() - started) / repeats]), "max")
    return took[0]


def compare(world, name, values, call, nbytes):
    buffer, times = np.full(nbytes // 4, 0, np.float32), {}
    for value in values:
        # A group keeps its first plan for a call.
        with mock.patch.object(thresholds, name, value):
            group = world.new_group(range(world.size), f"{name}-{value}-{nbytes}")
            call(group, buffer)
        times[group] = []
    repeats = max(round(BATCH_SECONDS / seconds(group, call, buffer, 3)), 1)
    for _ in range(ROUNDS):
        for group, each in times.items():
            each.append(seconds(group, call, buffer, repeats) * 1e6)
    return [round(statistics.median(each)) for each in times.values()]


with ranklink.init() as world:
    cases = message_cases if os.environ.get("RANKLINK_TRANSPORT") == "tcp" else segment_cases
    for name, values, call, sizes in cases(world.size):
        for nbytes in sizes:
            medians = compare(world, name, values, call, nbytes)
            if world.rank == 0:
                found = ", ".join(f"{v}: {m} µs" for v, m in zip(values, medians, strict=True))
                print(f"{world.size} ranks, {nbytes // KIB} KiB, {name} = {found}")
