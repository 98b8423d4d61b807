"""Collectives in a group's shared segment. The other tests reach it only after a few calls."""

import signal
import time
from pathlib import Path

import numpy as np
import pytest

import ranklink
from ranklink.collectives.schedule import Operation
from tests.tools.daemons import eventually
from tests.tools.inside import die, freeze, peer_pid, raises, thaw
from tests.tools.ranks import KILLED


def in_segment(group):
    for _ in range(4):
        group.all_reduce(np.zeros(group.size << 14, np.uint8))
    group.barrier()
    assert group._communicator.native.uses_segment
    return group


def run(group, operation, count, op, root, seed):
    """Returns the bytes of every buffer, on floats whose sum depends on its order."""
    chance, size = np.random.default_rng([seed, group.rank]), group.size
    part, whole, other = (
        (chance.standard_normal(n) * 10.0 ** chance.integers(-3, 4, n)).astype(np.float32)
        for n in (count, count * size * operation.has_blocks, 0)
    )
    if op == "max":
        # Of two zeros, the first is kept.
        part, whole = part * 0, whole * 0
    match operation:
        case Operation.ALL_REDUCE:
            group.all_reduce(part, op)
        case Operation.REDUCE:
            group.reduce(part, root, op)
        case Operation.BROADCAST:
            group.broadcast(part, root)
        case Operation.ALL_GATHER:
            group.all_gather(whole, part)
        case Operation.GATHER:
            group.gather(np.split(whole, size) if seed % 2 else whole, part, root)
        case Operation.REDUCE_SCATTER:
            group.reduce_scatter(np.split(whole, size)[group.rank] if seed % 2 else part, whole, op)
        case Operation.SCATTER:
            group.scatter(part, whole, root)
        case Operation.ALL_TO_ALL:
            other = np.tile(part, size) + np.repeat(np.arange(size, dtype=np.float32), count)
            group.all_to_all(whole := np.zeros_like(other), other)
    return part.tobytes(), whole.tobytes(), other.tobytes()


@pytest.mark.parametrize("size", [2, 3, 5, pytest.param(16, marks=pytest.mark.soak)])
def test_results_have_the_same_bits_as_by_messages(launch, size, repeats):
    # Each rank makes every rank's block, so a large group would spend minutes on its data.
    rounds, most = repeats(8, 60), 3 << (18 if size < 8 else 14)

    def rank(group):
        chance = np.random.default_rng(size)
        in_segment(group)
        for seed in range(rounds):
            for operation in list(Operation)[1:]:
                count = int(most ** ((seed % 8 + chance.random()) / 8))
                op, root = chance.choice(["sum", "avg"]), chance.integers(size)
                for each in (str(op), "max") if "reduce" in operation else ("",):
                    call = operation, count, each, int(root), seed
                    # A group's first collective always goes by messages.
                    with group.new_group(range(size)) as fresh:
                        assert run(group, *call) == run(fresh, *call), call

    launch(rank, size)


MISMATCHES = {
    "count": lambda group, odd: group.all_reduce(np.zeros(4 + odd)),
    "count, past the segment": lambda group, odd: group.all_gather(
        np.zeros((1 + odd * (4 << 20)) * group.size, np.uint8), bytes(1 + odd * (4 << 20))
    ),
    "root": lambda group, odd: group.broadcast(np.zeros(4), 0 if odd else 1),
    "collective": lambda group, odd: (
        group.gather(np.zeros(group.size), np.zeros(1), 0) if odd else group.barrier()
    ),
    "size": lambda group, odd: group.all_to_all(*np.zeros((2, group.size << odd))),
}


@pytest.mark.parametrize("field", MISMATCHES)
def test_every_rank_sees_a_mismatch(launch, field):
    def rank(group):
        in_segment(group)
        with raises(ranklink.Mismatch, f"{field.partition(',')[0]} differs"):
            MISMATCHES[field](group, group.rank == 2)
        with raises(ranklink.Mismatch):
            group.barrier()

    launch(rank, 3)


def test_one_rank_s_uneven_splits_send_all_to_messages(launch):
    def rank(group):
        in_segment(group)
        sent = [[1, 1, 1], [1, 1, 2], [1, 1, 1]]
        incoming = [each[group.rank] for each in sent]
        for _ in range(3):
            out, data = np.zeros(sum(incoming)), np.full(sum(sent[group.rank]), group.rank + 1.0)
            group.all_to_all(out, data, incoming, sent[group.rank])
            assert np.array_equal(out, np.repeat([1, 2, 3], incoming))
            group.all_reduce(total := np.ones(1))
            assert total == 3

    launch(rank, 3)


def test_what_a_rank_did_before_a_collective_is_known_after_it(launch):
    def rank(group):
        for _ in range(20):
            subgroup = group.new_group(range(3))
            in_segment(group)
            if group.rank == 0:
                subgroup.close()
            group.all_reduce(np.zeros(1))
            if group.rank > 0:
                with raises(ranklink.PeerLost, cause="left", ranks=[0]):
                    subgroup.send(b"x", 0)
                subgroup.close()

    launch(rank, 3)


def test_ranks_that_sleep_or_compute_are_woken(launch):
    def rank(group):
        in_segment(group)
        for turn in range(30):
            values = np.ones(100_000 if turn % 2 else 1, np.float32)
            time.sleep(0.003 * (turn % group.size == group.rank))
            work = group.all_reduce(values, async_op=True)
            work.wait() if turn % 4 < 2 else eventually(work.done)
            assert (values == group.size).all()

    launch(rank, 3)


def test_a_rank_that_dies_or_leaves_is_named(launch):
    def rank(group):
        pair = in_segment(group.new_group([0, 1])) if group.rank < 2 else None
        in_segment(group)
        if group.rank == 2:
            time.sleep(0.05)
            die()
        with raises(ranklink.PeerLost, cause="died", ranks=[2]):
            group.barrier()
        pair.barrier()
        if group.rank == 1:
            pair.close()
            # Had it left the job too, the death would be named as the first cause.
            group.recv(bytearray(1), 0)
        else:
            with raises(ranklink.PeerLost, cause="left", ranks=[1]):
                pair.barrier()
            group.send(b"x", 1)

    assert launch(rank, 3) == [None, None, KILLED]


def test_a_failure_of_a_rank_that_has_arrived_need_not_wait_for_a_late_one(launch, flags):
    def rank(group):
        in_segment(group)
        if group.rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        if group.rank == 2:
            flags.wait("heard")
        with pytest.raises(KeyboardInterrupt if group.rank == 0 else ranklink.Error) as raised:
            group.barrier()
        assert raised.type is not ranklink.Timeout
        flags.set("heard") if group.rank == 1 else flags.wait("heard")

    launch(rank, 3)


def test_a_rank_that_comes_after_a_time_out_gets_that_error(launch):
    def rank(group):
        pid = peer_pid(group)
        subgroup = in_segment(group.new_group([0, 1]))
        if group.rank == 0:
            group.recv(bytearray(1), 1)
            freeze(pid)
            group.send(b"x", 1)
        else:
            group.send(b"x", 0)
            group.recv(bytearray(1), 0)
        with raises(ranklink.Timeout, cause="frozen", ranks=[1]):
            subgroup.barrier(timeout=0.3 if group.rank == 0 else None)
        thaw(pid)
        group.barrier()

    launch(rank)


def test_a_closed_group_leaves_no_segment(launch):
    def rank(group):
        for calls in (1, 2, 3, 6):
            with group.new_group(range(3)) as subgroup:
                for _ in range(calls):
                    subgroup.barrier()
                assert subgroup._communicator.native.uses_segment or calls < 6
        return Path("/proc/self/maps").read_text().count("group-of-ranklink")

    assert launch(rank, 3) == [0] * 3
