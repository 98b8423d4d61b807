"""Graph mode."""

import ctypes
import gc
import statistics
import subprocess
from itertools import product

import numpy as np

import ranklink
from tests.tools.inside import raises
from tests.tools.reference import PRIME


def test_a_plan_replays_messages_and_collectives_with_no_daemon(launch_and_stop_daemon):
    def rank(group, no_daemon):
        mine, passed, whole, part = (np.zeros(n * PRIME, np.int64) for n in (1, 1, 3, 1))
        scratch = np.zeros(4 << 20, np.uint8)
        plans = group.capture(), group.capture(scratch)
        for plan in plans:
            with plan:
                sending = group.isend(mine, (group.rank + 1) % 3, tag=5)
                group.recv(passed, (group.rank - 1) % 3, tag=5)
                sending.wait()
                group.all_reduce(mine)
                group.all_gather(whole, passed)
                group.reduce_scatter(part, whole, algorithm="ring")
            assert 0 < plan.scratch_bytes <= 4 << 20
        with no_daemon():
            for plan, number in product(plans, range(1, 4)):
                mine[:] = number * (group.rank + 1)
                plan.run(async_op=True).wait() if number == 2 else plan.run(timeout=10)
                assert (mine == 6 * number).all()
                assert (part == 3 * number * ((group.rank - 1) % 3 + 1)).all()
                assert scratch.any() == (plan is plans[1])
        group.barrier()

    launch_and_stop_daemon(rank, 3)


def test_a_recorded_wait_for_a_collective_does_not_wait_for_messages(launch):
    def rank(group):
        inbox, value = np.zeros(1), np.ones(1)
        with group.capture() as plan:
            group.irecv(inbox, 1 - group.rank)
            group.all_reduce(value, async_op=True).wait()
            group.send(value, 1 - group.rank)
        plan.run(timeout=10)
        return inbox[0]

    assert launch(rank) == [2, 2]


def test_a_recorded_wait_is_for_its_own_message(launch):
    def rank(group):
        peer, (early, late), mine = 1 - group.rank, np.zeros((2, 1)), np.array([group.rank + 1.0])
        with group.capture() as plan:
            last = group.irecv(late, peer, tag=1)
            first = group.irecv(early, peer, tag=2)
            group.isend(mine, peer, tag=2).wait()
            first.wait()
            group.send(early, peer, tag=1)
            last.wait()
        plan.run(timeout=10)
        return early[0], late[0]

    assert launch(rank) == [(2, 1), (1, 2)]


COUNTER = """
#include <stddef.h>
extern "C" {
void* __libc_malloc(size_t);
static __thread size_t calls __attribute__((tls_model("initial-exec")));
void* malloc(size_t size) { return ++calls, __libc_malloc(size); }
size_t mallocs() { return calls; }
}
"""


def test_a_plan_keeps_its_buffers_and_replays_allocate_nothing(launch, scratch):
    def allocations(group):
        with group.capture() as plan:
            group.all_reduce(np.zeros(PRIME))
            group.all_gather(np.zeros(200), np.zeros(100))
        gc.collect()
        mallocs, counts = ctypes.CDLL(None).mallocs, []
        assert mallocs() > 0
        for _ in range(200):
            before = mallocs()
            plan.run()
            counts.append(mallocs() - before)
        return statistics.median(counts)

    def rank():
        medians = []
        for transport in ("shm", "tcp"):
            with ranklink.init(transport=transport) as group:
                medians.append(allocations(group))
        return medians

    counter = scratch / "counter.so"
    build = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", counter]
    subprocess.run(build, input=COUNTER, text=True, check=True)
    assert launch(rank, prefix=["env", f"LD_PRELOAD={counter}"]) == [[0, 0]] * 2


def test_a_plan_matches_plain_calls_and_is_checked_like_them(launch):
    def rank(group):
        value = np.ones(1)
        with group.capture() as plan:
            group.all_reduce(value)
        assert value[0] == 1
        plan.run() if group.rank else group.all_reduce(value)
        assert value[0] == 2
        with raises(ranklink.Mismatch, "reduce op differs in collective 2"):
            plan.run() if group.rank else group.all_reduce(value, "max")

    launch(rank)


def test_bad_captures_are_refused(launch):
    def rank(group):
        too_small = raises(ranklink.InvalidArgument, "scratch is 8 bytes", "at least 4000")
        with too_small, group.capture(bytearray(8)) as failed:
            group.all_reduce(np.zeros(500), algorithm="mesh")
        shared = np.zeros(8)
        with raises(ranklink.InvalidArgument, "scratch is overlapping"), group.capture(shared):
            group.all_reduce(shared[1:5])
        with group.capture() as plan:
            with raises(ranklink.InvalidArgument, "recording already"), group.capture():
                pass
            with raises(ranklink.InvalidArgument, "src is None"):
                group.recv(bytearray(1))
            with raises(ranklink.StaleHandle, "recording"):
                plan.run()
        with raises(ranklink.StaleHandle, "has failed"):
            failed.run()
        plan.run()
        group.barrier()

    launch(rank)
