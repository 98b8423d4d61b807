"""Every rank's schedule, proved on symbols and held against each algorithm's formulas."""

from itertools import product
from math import isqrt
from random import Random
from unittest import mock

import pytest

from ranklink.collectives import patterns, scheduler, selection, shortcuts, thresholds
from ranklink.collectives.algorithms import Algorithm, Choice
from ranklink.collectives.layout import Layout
from ranklink.collectives.preferences import Preference
from ranklink.collectives.schedule import Call, Operation, Receive, Reduce, Send
from tests.tools.symbolic import Machine

SERVED = [(a, operation) for a in Algorithm for operation in Operation if a.serves(operation)]
# With these, a few elements are enough to be cut into slices.
SLICED = {"ONE_SHOT": 0, "HUB": 0, "TREE_ALL_REDUCE": 0, "TREE_ROOTED": 0}


def calls_of(operation, size, count, root=0):
    if operation is not Operation.ALL_TO_ALL:
        return [Call(operation, count * (operation is not Operation.BARRIER), 1, root)] * size
    sent = [tuple((3 * a + b) % 3 * count for b in range(size)) for a in range(size)]
    received = list(zip(*sent, strict=True))
    return [Call(operation, sum(out), 1, 0, out, sent[r]) for r, out in enumerate(received)]


def prove(calls, layout, asked, **options):
    choice = selection.select(calls[0], layout, Preference(asked)).choice
    schedules = [scheduler.schedule(call, layout, choice, r) for r, call in enumerate(calls)]
    full = Machine(calls, schedules, **options).run()
    shorter = [shortcuts.schedule(calls[r], layout, choice, r, s) for r, s in enumerate(schedules)]
    if any(shorter):
        assert Machine(calls, shorter, **options).run().orders() == full.orders()


def cost(call, layout, asked, counted=Send):
    """The most steps that a rank takes, and the most elements in its `counted` steps."""
    choice = selection.select(call, layout, Preference(asked)).choice
    steps, elements = [], []
    for rank in range(layout.size):
        (only,) = scheduler.payload(call, layout, choice, rank).passes
        moves = (step for turn in only.rounds for step in turn.steps if isinstance(step, counted))
        steps.append(sum(bool(turn.peers) for turn in only.rounds))
        elements.append(sum(step.length for step in moves))
    return max(steps), max(elements)


def servers(count, ranks=1):
    return Layout((0, rank // ranks) for rank in range(count * ranks))


@pytest.fixture
def sliced():
    with mock.patch.multiple(thresholds, **SLICED):
        yield


@pytest.mark.parametrize(("algorithm", "operation"), SERVED)
def test_at_every_size(sliced, repeats, algorithm, operation):
    larger = 7 + SERVED.index((algorithm, operation)) % 12
    for size in repeats([*range(1, 7), larger], range(1, 65)):
        count = 1 if operation.has_blocks else 1 if operation is Operation.ALL_TO_ALL else size + 1
        prove(calls_of(operation, size, count, size // 3), servers(size), algorithm)


def log2(size):
    return (size - 1).bit_length()


def grid_steps(size):
    rows = patterns.grid(size)
    return len(rows[0]) + len(rows) - 2


RINGS = (Algorithm.RING, Algorithm.WHOLE_RING, Algorithm.DOUBLE_RING, Algorithm.PIPELINE)


def chain_steps(size, goes_both_ways):
    """A member h hops down a chain receives in round h and, unless last, sends in the next."""
    members = [{hop, size - hop} if goes_both_ways else {hop} for hop in range(1, size)]
    return max(len({*hops, *(hop + 1 for hop in hops)} - {size}) for hops in members)


def phase_steps(algorithm, size):
    """None where some members sit out, which the next two tests are about."""
    if algorithm is Algorithm.HD and size & size - 1:
        return None
    if algorithm is Algorithm.NHR_V1:
        return grid_steps(size) if len({*map(len, patterns.grid(size))}) == 1 else None
    if algorithm in (Algorithm.MESH, Algorithm.STAR):
        return 1
    return size - 1 if algorithm in RINGS else log2(size)


@pytest.mark.parametrize(
    ("algorithm", "operation"), [pair for pair in SERVED if pair[1] is not Operation.ALL_TO_ALL]
)
def test_a_phase_takes_its_steps_and_moves_each_slice_once(sliced, repeats, algorithm, operation):
    # What a root sends in a scatter or a broadcast, it receives in a gather or a reduce.
    counted = Receive | Reduce if operation in (Operation.GATHER, Operation.REDUCE) else Send
    is_cut = operation in (Operation.ALL_REDUCE, Operation.BROADCAST, Operation.REDUCE)
    for size in repeats([3, 4, 5, 8], range(3, 65)):
        if not (steps := phase_steps(algorithm, size)):
            continue
        count, expected = 2, (steps, 2 * (size - 1))
        if operation is Operation.BARRIER and algorithm is Algorithm.MESH and size > 8:
            # The root hears and answers. A hub below it also reports in between.
            count, expected = 0, (2 if size == 9 else 3, 0)
        elif operation is Operation.BARRIER:
            count, expected = 0, (steps, 0)
        elif is_cut and operation.is_rooted and algorithm is Algorithm.STAR:
            expected = 1, 2 * (size - 1)
        elif is_cut and operation.is_rooted and algorithm in RINGS:
            expected = chain_steps(size, algorithm is Algorithm.DOUBLE_RING), 2
        elif is_cut:
            count, expected = 2 * size, (2 * steps, 4 * (size - 1))
        assert cost(Call(operation, count), servers(size), algorithm, counted) == expected, size


@pytest.mark.parametrize("size", [9, 10, 74, 200])
def test_a_large_barrier_needs_one_channel_for_each_rank(size):
    calls, layout = calls_of(Operation.BARRIER, size, 0), servers(1, size)
    prove(calls, layout, Algorithm.NA)
    choice = selection.select(calls[0], layout, Preference(Algorithm.NA)).choice
    channels = {
        frozenset((rank, peer))
        for rank in range(size)
        for turn in scheduler.schedule(calls[0], layout, choice, rank).passes[0].rounds
        for peer in turn.peers
    }
    assert len(channels) == size - 1


def test_halving_doubling_pays_two_steps_and_a_buffer_for_the_odd_ranks(sliced, repeats):
    for size in repeats(range(2, 14), range(2, 65)):
        power = 1 << size.bit_length() - 1
        is_odd = power != size
        expected = 2 * log2(power) + 2 * is_odd, 2 * (power - 1) + power * is_odd
        assert cost(Call(Operation.ALL_REDUCE, power), servers(size), Algorithm.HD) == expected


def test_the_grid_takes_about_the_square_root_in_steps(sliced, repeats):
    lengths = {size: [*map(len, patterns.grid(size))] for size in (5, 7, 8, 11)}
    assert lengths == {5: [5], 7: [3, 2, 2], 8: [4, 4], 11: [4, 4, 3]}
    for size in repeats([*range(2, 14), 23], range(2, 65)):
        steps, _ = cost(Call(Operation.ALL_REDUCE, size), servers(size), Algorithm.NHR_V1)
        assert steps == 2 * grid_steps(size) <= 4 * isqrt(size) + 4


@pytest.mark.parametrize("size", [2, 3, 7, 16])
def test_the_direct_algorithms_and_the_tree(size):
    layout, one = servers(size), Call(Operation.ALL_REDUCE, 5)
    assert cost(one, layout, Algorithm.MESH) == (1 if size <= 3 else 2, 5 * (size - 1))
    assert cost(one, layout, Algorithm.NHR) == (2 * log2(size), 5 * log2(size))
    exchange = Call(Operation.ALL_TO_ALL, 5 * size, 1, 0, (5,) * size, (5,) * size)
    assert cost(exchange, layout, Algorithm.PAIRWISE) == (size - 1, 5 * (size - 1))
    assert cost(exchange, layout, Algorithm.MESH) == (1, 5 * (size - 1))


@pytest.mark.parametrize(("count", "ranks"), [(2, 2), (3, 4), (5, 3), (8, 2)])
def test_levels_add_their_steps_and_send_no_more_than_a_ring(sliced, count, ranks):
    size, layout = count * ranks, servers(count, ranks)
    across = count - 1 if count <= 3 else log2(count)
    for algorithm, steps in {
        Algorithm.NHR: 1 + log2(count),
        Algorithm.PIPELINE: count,
        Algorithm.AHC: log2(ranks) + across,
        Algorithm.AHC_BROKE: log2(ranks) + across,
    }.items():
        assert cost(Call(Operation.ALL_REDUCE, size), layout, algorithm) == (
            2 * steps,
            2 * size - 2,
        )


@pytest.mark.parametrize(("count", "ranks"), [(1, 1), (1, 2), (3, 1), (4, 8)])
@pytest.mark.parametrize("nbytes", [thresholds.ONE_SHOT, 1 << 30])
def test_scratch_memory_is_bounded(count, ranks, nbytes):
    layout, in_place = servers(count, ranks), ("all_reduce", "broadcast", "all_gather")
    for algorithm, operation in SERVED:
        call = calls_of(operation, layout.size, nbytes)[-1]
        choice = selection.select(call, layout, Preference(algorithm)).choice
        scratch = scheduler.schedule(call, layout, choice, layout.size - 1).scratch
        assert scratch <= (thresholds.ONE_SHOT if operation in in_place else thresholds.SCRATCH)


def random_layout(random, most):
    """Up to `most` pods, servers in a pod and ranks on a server, numbered in any order."""

    def some():
        return range(random.randint(1, most))

    homes = [(pod, server) for pod in some() for server in some() for _ in some()]
    random.shuffle(homes)
    return Layout(homes)


@pytest.mark.parametrize(("algorithm", "operation"), SERVED)
def test_over_random_hierarchies(repeats, algorithm, operation):
    random = Random(f"{algorithm} {operation}")
    names = [Algorithm.NA, *(each for each in Algorithm if each.serves(operation))]
    for most in repeats([3] * 3, [3, 4] * 15):
        layout, levels = random_layout(random, most), random.choices(names, k=3)
        levels[random.randrange(3)] = algorithm
        asked = random.choice([algorithm, Choice(*levels)])
        count = random.randint(0, 5 if operation.has_blocks else 60)
        calls = calls_of(operation, layout.size, count, random.randrange(layout.size))
        limits = {name: random.choice([0, 1 << 20]) for name in SLICED}
        with mock.patch.multiple(thresholds, MESSAGE=random.choice([3, 1 << 20]), **limits):
            prove(calls, layout, asked, in_place=operation.has_blocks and random.random() < 0.5)


@pytest.mark.parametrize("algorithm", [Algorithm.HD, Algorithm.NHR, Algorithm.NB])
def test_the_logarithmic_ones_at_1024_ranks(sliced, repeats, algorithm):
    """The quick run has 128. Five elements keep the number of symbols down."""
    layout = servers(1, repeats(128, 1024))
    for operation in (Operation.ALL_REDUCE, Operation.BARRIER):
        prove(calls_of(operation, layout.size, 5), layout, algorithm)
    for operation in repeats([], [Operation.BROADCAST, Operation.REDUCE]):
        prove(calls_of(operation, layout.size, 5, layout.size // 3), layout, algorithm)
    whole, choice = Call(Operation.ALL_REDUCE, layout.size), Choice(algorithm)
    for rank in (0, layout.size // 3, layout.size - 1):
        (only,) = scheduler.payload(whole, layout, choice, rank).passes
        sends = [[s.length for s in turn.steps if isinstance(s, Send)] for turn in only.rounds]
        assert sum(map(bool, sends)) == 2 * log2(layout.size)
        assert sum(map(sum, sends)) == 2 * (layout.size - 1)


@pytest.mark.parametrize("pattern", [patterns.RING, patterns.BACKWARD_RING])
def test_a_ring_s_scatter_is_what_tracing_gives(pattern):
    traced = pattern._replace(scatter=None)
    for case in [(size, *two) for size in range(1, 8) for two in product(range(size), repeat=2)]:
        assert patterns.scatter(pattern, *case) == patterns.scatter(traced, *case)


@pytest.mark.parametrize("fault", ["lost", "twice", "stuck"])
def test_the_checker_finds_faults(sliced, fault):
    calls, layout = calls_of(Operation.ALL_REDUCE, 3, 3), servers(3)
    choice = Choice(across_servers=Algorithm.RING)
    schedules = [scheduler.schedule(call, layout, choice, rank) for rank, call in enumerate(calls)]
    for schedule in schedules:
        rounds = schedule.passes[0].rounds
        first = rounds[0]._make
        rounds[:1] = {
            "lost": [],
            "twice": rounds[:1] * 2,
            "stuck": [first([[step]]) for step in rounds[0].steps],
        }[fault]
    words = {"lost": "wrong result", "twice": "arrives twice", "stuck": "deadlock"}[fault]
    with pytest.raises(AssertionError, match=words):
        Machine(calls, schedules).run()
