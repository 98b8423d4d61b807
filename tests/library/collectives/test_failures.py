"""Ranks that disagree, die or stay away."""

import os
import signal
import time
from itertools import product

import numpy as np
import pytest

import ranklink
from tests.tools.inside import die, pattern, raises
from tests.tools.ranks import KILLED
from tests.tools.reference import PRIME, check


def ones(count=8, dtype=np.float32):
    return np.ones(count, dtype)


DIFFERENCES = {
    "count": (lambda g, odd: g.all_reduce(ones(8 + odd)), "8", "9"),
    "count, and so the algorithm": (
        lambda g, odd: g.all_reduce(ones(1 << 20 * odd)),
        "1",
        "1048576",
    ),
    "count, of none": (lambda g, odd: g.all_reduce(ones(8 * odd)), "0", "8"),
    "dtype": (lambda g, odd: g.all_reduce(ones(8, "i4" if odd else "f4")), "float32", "int32"),
    "reduce op": (lambda g, odd: g.all_reduce(ones(), "max" if odd else "sum"), "sum", "max"),
    "root, so that both only send": (lambda g, odd: g.broadcast(ones(), 2 * odd), "0", "2"),
    "root, so that both only receive": (lambda g, odd: g.reduce(ones(PRIME), 2 * odd), "0", "2"),
    "collective": (
        lambda g, odd: g.barrier() if odd else g.broadcast(ones(), 0),
        "broadcast",
        "barrier",
    ),
    "algorithm": (
        lambda g, odd: g.all_reduce(ones(), algorithm="ring" if odd else "nb"),
        "MESH-NB-NA",
        "MESH-RING-NA",
    ),
}


def new_job(name):
    """A mismatch uses a job up, and joining another costs less than new processes do."""
    return ranklink.init(job=f"{os.environ['RANKLINK_JOB']}-{name}")


def test_after_a_hundred_good_calls_one_rank_differs(launch, nodes):
    def differ(group, difference):
        call, usual, odd = DIFFERENCES[difference]
        for _ in range(100):
            group.all_reduce(ones())
        field = f"{difference.partition(',')[0]} differs in collective 101"
        with raises(ranklink.Mismatch, field, f"has {usual}", f"has {odd}", "rank 2 has") as caught:
            call(group, group.rank == 2)
        assert 2 in caught.error.ranks
        for later in (group.barrier, lambda: group.send(b"", (group.rank + 1) % 5)):
            with raises(ranklink.Mismatch, field):
                later()

    def rank():
        for number, difference in enumerate(DIFFERENCES):
            with new_job(number) as group:
                differ(group, difference)

    launch(rank, 5, on=nodes, RANKLINK_TIMEOUT=5)


def test_a_mismatch_is_found_while_nobody_waits_and_spares_other_groups(launch):
    def rank(group):
        some = group.new_group([0, 1, 2])
        work = some.all_reduce(ones(8 + (group.rank == 1)), async_op=True)
        while not work.done():
            time.sleep(0.01)
        for call in (work.wait, some.barrier, lambda: some.recv(ones())):
            with raises(ranklink.Mismatch, "count differs", some.name):
                call()
        check(group, "all_reduce", 5)

    launch(rank, 3)


def test_a_split_of_the_wrong_size(launch, nodes):
    def differ(group, count, surplus):
        in_splits = [count, count, count + surplus * (group.rank == 0)]
        guarded = np.full(3 * count + 8, 7)
        sizes = f"({8 * (count + surplus)} bytes)", f"({8 * count} bytes)"
        with raises(ranklink.Mismatch, "size differs", *sizes):
            group.all_to_all(guarded[:-8], np.zeros(sum(in_splits), np.int64), None, in_splits)
        assert (guarded[-8:] == 7).all()

    def rank():
        for count, surplus in product([10, PRIME], [3, -3]):
            with new_job(count + surplus) as group:
                differ(group, count, surplus)

    launch(rank, 3, on=nodes, RANKLINK_TIMEOUT=5)


@pytest.mark.parametrize("operation", ["all_reduce", "broadcast", "all_to_all"])
def test_a_rank_killed_in_mid_collective_is_named_by_all(launch, nodes, operation):
    def rank(group):
        check(group, operation, 1)
        if group.rank == 3:
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            signal.setitimer(signal.ITIMER_REAL, 0.05)
        arguments = {
            "all_reduce": [ones(6 << 17)],
            "broadcast": [ones(6 << 17), 0],
            "all_to_all": [ones(6 << 17), ones(6 << 17)],
        }[operation]
        works = []
        with raises(ranklink.PeerLost, "rank 3", cause="died") as caught:
            while True:
                works.append(getattr(group, operation)(*arguments, async_op=True))
                if len(works) > 2:
                    works.pop(0).wait()
        return caught.error.ranks[0]

    assert launch(rank, 6, on=nodes) == [3, 3, 3, KILLED, 3, 3]


def test_a_death_spares_the_groups_that_the_rank_was_not_in(launch, flags):
    def rank(group):
        group.barrier()
        if group.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        pair, inbox = group.new_group([0, 1]), ones()
        work = pair.irecv(inbox)
        with raises(ranklink.PeerLost, cause="died"):
            group.barrier()
        flags.meet("heard", group.rank, range(2))
        check(pair, "all_reduce", PRIME)
        pair.send(ones(), 1 - group.rank)
        return work.wait()

    assert launch(rank, 3) == [1, 0, KILLED]


def test_a_time_out_in_a_subgroup_names_the_absent_rank(launch, nodes, flags):
    def rank(group):
        check(group, "all_to_all", 1)
        for async_op in (False, True):
            if group.rank in (1, 2):
                some = group.new_group([1, 2, 3], name="some")
                with raises(ranklink.Timeout, "rank 3", "timed out", cause="not_calling") as caught:
                    some.all_reduce(ones(), timeout=1, async_op=async_op).wait(30)
                assert caught.error.ranks == [3]
            flags.meet(f"done-{async_op}", group.rank, range(4))
        group.barrier()

    launch(rank, 4, on=nodes)


@pytest.mark.parametrize("in_subgroup", [False, True])
def test_ctrl_c_at_one_rank_fails_the_collective_at_all(launch, flags, in_subgroup):
    def rank(job):
        group = job.new_group([0, 1, 2]) if in_subgroup else job
        group.all_reduce(ones(PRIME))
        if group.rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with raises(KeyboardInterrupt):
                group.all_reduce(ones(PRIME))
            flags.set("interrupted")
        if group.rank == 2:
            flags.wait("interrupted")
        with raises(ranklink.StaleHandle, "rank 0's all_reduce was interrupted"):
            group.all_reduce(ones(PRIME), timeout=5)
        flags.meet("done", group.rank, range(3))

    launch(rank, 3)


def test_a_wait_that_times_out_can_be_repeated(launch, flags):
    def rank(group):
        if group.rank:
            flags.wait("timed out")
        work = group.all_reduce(buffer := ones(), async_op=True)
        if not group.rank:
            with raises(ranklink.Timeout, "all_reduce 1"):
                work.wait(0.01)
            flags.set("timed out")
        work.wait()
        return buffer[0]

    assert launch(rank) == [2, 2]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_messages_between_survivors_go_on_after_a_death_in_a_large_all_reduce(
    launch, transport, repeats
):
    def rank(group):
        buffer, survivors = ones(8 << 20), [each for each in range(3) if each != group.rank]
        group.all_reduce(buffer)
        if group.rank == 3:
            signal.signal(signal.SIGALRM, lambda *_: die())
            signal.setitimer(signal.ITIMER_REAL, delay)
        with raises(ranklink.PeerLost, cause="died", ranks=[3]):
            while True:
                group.all_reduce(buffer, "max")
        buffer[:] = 0
        for size in (8, 1 << 20):
            sends = [group.isend(pattern(size, group.rank), peer) for peer in survivors]
            for peer in survivors:
                group.recv(inbox := np.empty(size, np.uint8), peer)
                assert np.array_equal(inbox, pattern(size, peer))
            for work in sends:
                work.wait()
        check(group.new_group(range(3)), "all_reduce", PRIME)
        return bool(buffer.any())

    for attempt in range(repeats(1, 20)):
        delay = 0.02 + 0.003 * attempt
        assert launch(rank, 4, RANKLINK_TRANSPORT=transport) == [False, False, False, KILLED]
