"""Survivors and daemons hold no more after many replacements than after a few."""

import gc
import sys

import numpy as np
import psutil
import pytest

import ranklink
from tests.tools.daemons import eventually, holdings
from tests.tools.inside import die, exchange
from tests.tools.ranks import KILLED, each

SURVIVORS, VICTIMS = (1, 2), (0, 3)
# A leak of one object in each round exceeds the first, and one of 4 KiB the second.
SPARE_OBJECTS, SPARE_BYTES = 500, 2 << 20


@pytest.mark.timeout(1800)
def test_rounds_of_kill_and_replace(start_nodes, launch, flags, repeats):
    # Bounded records, as of ended calls, fill during the long run's warm-up.
    warm, last = repeats((2, 8), (300, 1300))

    def rank(group):
        number, objects = np.zeros(1, np.int64), []
        region = group.allocate(4096, "weights")
        while True:
            group.broadcast(number, SURVIVORS[0])
            group.all_to_all(np.zeros(4), np.zeros(4))
            exchange(group.create_channel(group.rank ^ 1, "t", memory=[region]))
            group.new_group(range(4)).barrier()
            group.agree(True)
            if number[0] in (warm, last):
                gc.collect()
                objects.append(len(gc.get_objects()))
                flags.meet(f"round{number[0]}", group.rank, [*range(4), "test"])
            if number[0] == last:
                return objects
            if group.rank == VICTIMS[number[0] % 2]:
                die()
            with pytest.raises(ranklink.PeerLost):
                group.barrier()
            group = group.recover()
            number += 1

    def measure(number, check=lambda: True):
        job.wait_for(flags, *each(f"round{number}", range(4)))
        eventually(check)
        found = [holdings(pid) for pid in pids], [psutil.Process(p).memory_info().rss for p in pids]
        flags.set(f"round{number}-test")
        return found

    nodes = start_nodes(2)
    job = launch.start(rank, 4, on=nodes)
    pids = [*(job.ranks[rank].pid for rank in SURVIVORS), *(node.process.pid for node in nodes)]
    for number in range(last):
        if number == warm:
            held, resident = measure(warm)
        victim = VICTIMS[number % 2]
        assert job.ranks[victim].outcome() == (True, KILLED)
        spare = launch.start(rank, 4, ranks=[victim], on=nodes, job=job.name, RANKLINK_REPLACE=1)
        job.ranks[victim] = spare.ranks[0]

    def holds_no_more():
        return (np.array([holdings(pid) for pid in pids]) <= held).all()

    held_now, resident_now = measure(last, holds_no_more)
    results, growth = job.results(), np.subtract(resident_now, resident)
    objects = [results[rank][1] - results[rank][0] for rank in SURVIVORS]
    print(f"held {held}, then {held_now}; {growth} more bytes, {objects} objects", file=sys.stderr)
    assert max(growth) < SPARE_BYTES
    assert max(objects) < SPARE_OBJECTS
