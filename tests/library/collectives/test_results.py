"""Real runs against NumPy."""

import asyncio
import hashlib
import resource
import threading
import warnings
from itertools import product

import numpy as np
import pytest

import ranklink
from ranklink.collectives.schedule import Operation
from tests.tools.inside import raises, resident_mib
from tests.tools.reference import PRIME, algorithms, check, data

INTEGERS = [f"{kind}int{bits}" for kind in ("", "u") for bits in (8, 16, 32, 64)]
UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


@pytest.fixture(params=["one node", "two nodes"])
def on(request):
    """Three ranks or more on two nodes use both transports, so most tests take only `nodes`."""
    if request.param == "two nodes":
        return request.getfixturevalue("nodes")
    return [request.getfixturevalue("daemon")]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_every_operation_and_algorithm_matches_numpy(launch, on, repeats, size):
    # Planning is the cost. The quick run names algorithms in one flat job and one of two levels.
    is_named = repeats((size, len(on)) in [(3, 1), (5, 2)], True)
    is_sampled, dtype = repeats((True, np.int16), (False, np.int64))

    def rank(group):
        for operation in Operation:
            for number, algorithm in enumerate(algorithms(operation) if is_named else [None]):
                counts = [0, 1, size - 1, PRIME]
                if is_sampled and algorithm:
                    counts = [counts[number % 4]] if size == 3 else [1009]
                for count in dict.fromkeys(counts):
                    root = (number + count) % size
                    check(group, operation, count, root, dtype, algorithm=algorithm)
        return True

    assert all(launch(rank, size, on=on[:size]))


def test_large_reductions_without_single_copy(launch):
    def rank(group):
        for operation in ("all_reduce", "reduce", "reduce_scatter"):
            check(group, operation, PRIME, dtype=np.complex128)
        return True

    assert all(launch(rank, 3, TEST_FORBID_PTRACE=1))


def random_bits(rank, dtype):
    """Any bit pattern: infinities, NaNs and subnormal numbers among them."""
    values = np.random.default_rng(rank).integers(0, 256, 16 * 4501, np.uint8)
    return values % 2 == 1 if dtype == "bool" else values.view(dtype)


def test_every_reduction_of_every_type(launch, on):
    def rank(group):
        warnings.simplefilter("ignore")
        for dtype in (
            "bool",
            *INTEGERS,
            "float16",
            "float32",
            "float64",
            "complex64",
            "complex128",
        ):
            left, right = (random_bits(each, dtype) for each in range(2))
            kind = left.dtype.kind
            expected = {op: ufunc(left, right) for op, ufunc in UFUNCS.items() if kind in "biu"}
            if kind in "fc":
                expected = {
                    op: UFUNCS[op](left, right) for op in list(UFUNCS)[: 4 if kind == "f" else 1]
                }
                expected["avg"] = (expected["sum"].view(left.real.dtype) / 2).view(dtype)
            elif kind == "b":
                expected["avg"] = left & right
            else:
                total = expected["sum"]
                expected["avg"] = total // 2 + (total % 2) * (total < 0)
            for op in (*UFUNCS, "avg"):
                mine = random_bits(group.rank, dtype)
                if op not in expected:
                    with raises(ranklink.InvalidArgument, repr(op), dtype):
                        group.all_reduce(mine, op)
                    continue
                group.all_reduce(mine, op)
                assert np.array_equal(mine, expected[op], equal_nan=kind in "fc"), (dtype, op)
        return True

    assert all(launch(rank, on=on))


def test_floats_have_the_same_bits_on_every_rank_in_every_run(launch, nodes):
    def rank(group):
        digest = hashlib.sha256()
        noise = np.random.default_rng(group.rank).standard_normal(PRIME, np.float32)
        noise[group.rank] = np.nan if group.rank == 3 else 1e30
        for algorithm, count in product(algorithms("all_reduce"), (3001, PRIME)):
            group.all_reduce(values := noise[:count].copy(), algorithm=algorithm)
            assert np.flatnonzero(np.isnan(values)).tolist() == [3]
            digest.update(values)
        return digest.hexdigest()

    assert len({*launch(rank, 5, on=nodes), *launch(rank, 5, on=nodes)}) == 1


def test_any_dtype_moves_and_uneven_splits_land_in_order(launch, nodes):
    def block(source, target):
        return np.full((source + 2 * target) % 4 * 9001, f"{source}>{target}".encode(), "S3")

    def rank(group):
        outgoing = [block(group.rank, peer) for peer in range(3)]
        incoming = [block(peer, group.rank) for peer in range(3)]
        for algorithm in algorithms("all_to_all"):
            out = np.zeros_like(np.concatenate(incoming))
            splits = [*map(len, incoming)], [*map(len, outgoing)]
            group.all_to_all(out, np.concatenate(outgoing), *splits, algorithm=algorithm)
            assert np.array_equal(out, np.concatenate(incoming))
        text = b"read-only at its source" if group.rank == 1 else bytearray(23)
        group.broadcast(text, 1)
        return bytes(text)

    assert set(launch(rank, 3, on=nodes)) == {b"read-only at its source"}


def test_a_list_of_buffers_stands_for_the_whole(launch, nodes):
    def rank(group):
        parts = [data(each, PRIME) for each in range(3)]
        mine = parts[group.rank]
        for algorithm in algorithms("all_gather"):
            group.all_gather(out := [np.zeros_like(mine) for _ in parts], mine, algorithm=algorithm)
            assert np.array_equal(out, parts)
            group.reduce_scatter(part := np.zeros_like(mine), tuple(parts), algorithm=algorithm)
            assert np.array_equal(part, 3 * mine)
        group.scatter(part, parts, 1)
        group.gather(out := [np.zeros_like(mine) for _ in parts], part, 2)
        assert group.rank != 2 or np.array_equal(out, parts)
        uneven = [np.zeros(each, np.int64) for each in range(3)]
        group.all_to_all(uneven, [np.full(group.rank, 7)] * 3)
        return [each.tolist() for each in uneven]

    assert launch(rank, 3, on=nodes) == [[[], [7], [7, 7]]] * 3


def test_a_part_may_be_its_own_block_of_the_whole(launch):
    def rank(group):
        whole = np.stack([data(group.rank, PRIME)] * 3)
        group.reduce_scatter(whole[group.rank], whole)
        group.all_gather(whole, whole[group.rank])
        return (whole == sum(data(each, PRIME) for each in range(3))).all()

    assert all(launch(rank, 3))


def test_sixty_four_mebibytes_need_little_extra_memory(launch, on):
    def rank(group):
        whole, part = np.ones(16 << 20, np.float32), np.full(4 << 20, 0, np.float32)
        # The first call loads code and starts threads, whatever its size.
        group.all_reduce(np.zeros(1, np.float32))
        before = resident_mib()
        group.all_reduce(whole)
        group.reduce(whole, 0, algorithm="ring")
        group.reduce_scatter(part, whole, algorithm="ring")
        assert part.min() == part.max() == 16 + 3 * 4
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10) - before

    assert max(launch(rank, 4, on=on)) < 32


def test_groups_and_messages_are_in_flight_together(launch, nodes):
    def rank(group):
        row = group.new_group([group.rank // 2 * 2, group.rank // 2 * 2 + 1])
        column = group.new_group([group.rank % 2 + 2, group.rank % 2], name="column")
        assert ranklink.get_group("column") is column
        assert (column.rank, column.size) == (1 - group.rank // 2, 2)
        groups = [group, row, column]
        buffers = [np.full(PRIME, group.rank + 1) for _ in groups]
        inbox = np.zeros(1, np.int64)
        works = [column.irecv(inbox), row.isend(np.array([-1]), 1 - row.rank)]
        # Each rank starts them in an order of its own.
        for index in np.random.default_rng(group.rank).permutation(3):
            works.append(groups[index].all_reduce(buffers[index], async_op=True))
        threads = [threading.Thread(target=work.wait) for work in works[2:]]
        for thread in threads:
            thread.start()
        column.send(np.array([group.rank]), 1 - column.rank)
        assert works[0].wait() == 1 - column.rank
        assert inbox[0] == group.rank ^ 2
        assert row.recv(inbox) == 1 - row.rank
        for thread in threads:
            thread.join()
        return [set(buffer.tolist()) for buffer in buffers]

    assert launch(rank, 4, on=nodes) == [
        [{10}, {3 + r // 2 * 4}, {4 + r % 2 * 2}] for r in range(4)
    ]


def test_a_new_group_needs_no_daemon_for_connected_peers(launch_and_stop_daemon):
    def rank(group, no_daemon):
        check(group, "all_to_all", 1)
        with no_daemon():
            if group.rank:
                with group.new_group([3, 1, 2]) as some, some.new_group([0, 1, 2]) as again:
                    check(some, "all_reduce", PRIME, timeout=10)
                    check(again, "gather", 5, timeout=10)
                with raises(ranklink.StaleHandle, "closed"):
                    some.barrier()
                with raises(ranklink.StaleHandle, "new_group", "closed"):
                    some.new_group([some.rank])
            group.barrier()

    launch_and_stop_daemon(rank, 4)


def test_a_subgroup_makes_channels_by_its_own_ranks(launch):
    def rank(group):
        if group.rank != 1:
            pair = group.new_group([2, 0])
            channel = pair.create_channel(1 - pair.rank, "t")
            channel.notify(0)
            channel.wait(0)
            assert (channel.peer, channel.name) == (1 - pair.rank, "t_0_2")
        group.barrier()

    launch(rank, 3)


def test_work_goes_on_while_nobody_waits(launch, nodes):
    def rank(group):
        buffers = [np.full(4 * PRIME, group.rank) for _ in range(3)]
        works = [group.all_reduce(buffer, async_op=True) for buffer in buffers]
        while not all(work.done() for work in works):
            threading.Event().wait(0.01)
        return {int(value) for each in buffers for value in (each.min(), each.max())}

    assert launch(rank, 3, on=nodes) == [{3}] * 3


def test_asyncio_has_every_collective(launch):
    async def main():
        async with ranklink.aio.init() as group:
            pair = group.new_group([1, 0])
            value, both = np.array([group.rank + 1.0]), np.zeros(2)
            await asyncio.gather(
                group.all_gather(both, value.copy()), pair.all_reduce(value, "avg")
            )
            async with group.capture() as plan:
                await group.all_reduce(both)
            await plan.run()
            await plan.run(async_op=True)
            return value.tolist(), both.tolist()

    assert launch(lambda: asyncio.run(main())) == [([1.5], [4.0, 8.0])] * 2


def test_bad_arguments_are_refused_and_break_nothing(launch):
    def rank(group):
        four, eight = np.zeros(4), np.zeros(8)
        for words, call in {
            "op is 'mean'; expected one of sum": lambda: group.all_reduce(four, "mean"),
            "src is 2": lambda: group.broadcast(four, 2),
            "out is 4 x float64; expected 2 times part": lambda: group.all_gather(
                four, np.zeros(4)
            ),
            "whole is 8 x float64": lambda: group.reduce_scatter(np.zeros(4, np.int64), eight),
            "overlapping part": lambda: group.all_gather(eight, eight[2:6]),
            "out is a list of 1": lambda: group.all_gather([eight], four),
            "a list with 8 x float64": lambda: group.all_gather([np.zeros(4), eight], four),
            "float64 and uint8": lambda: group.all_to_all(eight, [four, b""]),
            "since it has splits": lambda: group.all_to_all(eight, [four, four], None, [4, 4]),
            "overlapping data": lambda: group.all_to_all(four, four),
            "a multiple of 2": lambda: group.all_to_all(np.zeros(3), four),
            "add up to 4": lambda: group.all_to_all(four, np.zeros(4), [1, 1]),
            "sends itself": lambda: group.all_to_all(four, np.zeros(4), [1, 3], [3, 1]),
            "one of mesh, pairwise": lambda: group.all_to_all(four, np.zeros(4), algorithm="ring"),
            "one of ring, double_ring": lambda: group.all_reduce(four, algorithm="star"),
            "algorithm is 'tree'": lambda: group.all_reduce(four, algorithm="tree"),
            "algorithm is 3": lambda: group.all_reduce(four, algorithm=3),
            "C-contiguous": lambda: group.all_reduce(eight[::2]),
            "read-only": lambda: group.all_reduce(b"1234"),
            "among them": lambda: group.new_group([1 - group.rank]),
            "distinct": lambda: group.new_group([0, 1, 1]),
            "ranks[2] is 2": lambda: group.new_group([0, 1, 2]),
        }.items():
            with raises(ranklink.InvalidArgument, words):
                call()
        check(group, "all_reduce", 3, op=" SUM ", algorithm="mesh-na-na")

    launch(rank)
