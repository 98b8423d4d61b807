"""Every rank's schedule, proved on symbols and held against each algorithm's formulas."""

from math import isqrt
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranklink.collectives import patterns, planner, selection, thresholds
from ranklink.collectives.layout import Layout
from ranklink.collectives.names import Algorithm, Choice
from ranklink.collectives.schedule import Call, Operation, Send
from ranklink.collectives.wishes import Wish
from tests.tools.symbolic import Machine

SERVED = [(a, operation) for a in Algorithm for operation in Operation if a.serves(operation)]
# With these, a few elements are enough to be cut into slices.
SLICED = {"ONE_SHOT": 0, "TREE_ALL_REDUCE": 0, "TREE_ROOTED": 0}


def calls_of(operation, size, count, root=0):
    if operation is not Operation.ALL_TO_ALL:
        return [Call(operation, count * (operation is not Operation.BARRIER), 1, root)] * size
    sent = [tuple((3 * a + b) % 3 * count for b in range(size)) for a in range(size)]
    received = list(zip(*sent, strict=True))
    return [Call(operation, sum(out), 1, 0, out, sent[r]) for r, out in enumerate(received)]


def prove(calls, layout, asked, **options):
    choice = selection.select(calls[0], layout, Wish(asked)).choice
    schedules = [planner.schedule(call, layout, choice, r) for r, call in enumerate(calls)]
    Machine(calls, schedules, **options).run()


def cost(call, layout, asked):
    """The most steps that a rank takes, and the most elements that it sends."""
    choice = selection.select(call, layout, Wish(asked)).choice
    steps, elements = [], []
    for rank in range(layout.size):
        (only,) = planner.payload(call, layout, choice, rank).passes
        sends = (step for turn in only.rounds for step in turn.steps if isinstance(step, Send))
        steps.append(sum(bool(turn.peers) for turn in only.rounds))
        elements.append(sum(send.length for send in sends))
    return max(steps), max(elements)


def servers(count, ranks=1):
    return Layout((0, rank // ranks) for rank in range(count * ranks))


@pytest.fixture
def sliced():
    with mock.patch.multiple(thresholds, **SLICED):
        yield


@pytest.mark.parametrize(("algorithm", "operation"), SERVED)
def test_at_every_size(sliced, repeats, algorithm, operation):
    # The quick run gives each pair a share of the larger sizes, and so still covers them all.
    share = range(10 + SERVED.index((algorithm, operation)) % 27, 65, 27)
    for size in repeats([*range(1, 10), *share], range(1, 65)):
        count = 1 if operation.has_blocks else 1 if operation is Operation.ALL_TO_ALL else size + 1
        prove(calls_of(operation, size, count, size // 3), servers(size), algorithm)


def log2(size):
    return (size - 1).bit_length()


def grid_steps(size):
    rows = patterns.grid(size)
    return len(rows[0]) + len(rows) - 2


PHASE_STEPS = {
    Algorithm.RING: lambda size: size - 1,
    Algorithm.DOUBLE_RING: lambda size: size - 1,
    Algorithm.PIPELINE: lambda size: size - 1,
    Algorithm.MESH: lambda size: 1,
    Algorithm.NHR: log2,
    Algorithm.NB: log2,
}


@pytest.mark.parametrize("algorithm", PHASE_STEPS)
def test_a_phase_takes_its_steps_and_sends_each_slice_once(sliced, repeats, algorithm):
    for size in repeats([*range(2, 18), 33], range(2, 65)):
        steps, layout = PHASE_STEPS[algorithm](size), servers(size)
        for operation in (Operation.ALL_GATHER, Operation.REDUCE_SCATTER):
            assert cost(Call(operation, 2), layout, algorithm) == (steps, 2 * (size - 1))
        call = Call(Operation.ALL_REDUCE, 2 * size)
        assert cost(call, layout, algorithm) == (2 * steps, 4 * (size - 1))


def test_halving_doubling_pays_two_steps_and_a_buffer_for_the_odd_ranks(sliced):
    for size in range(2, 65):
        power = 1 << size.bit_length() - 1
        is_odd = power != size
        expected = 2 * log2(power) + 2 * is_odd, 2 * (power - 1) + power * is_odd
        assert cost(Call(Operation.ALL_REDUCE, power), servers(size), Algorithm.HD) == expected


def test_the_grid_takes_about_the_square_root_in_steps(sliced):
    lengths = {size: [*map(len, patterns.grid(size))] for size in (5, 7, 8, 11)}
    assert lengths == {5: [5], 7: [3, 2, 2], 8: [4, 4], 11: [4, 4, 3]}
    for size in range(2, 65, 3):
        steps, _ = cost(Call(Operation.ALL_REDUCE, size), servers(size), Algorithm.NHR_V1)
        assert steps == 2 * grid_steps(size) <= 4 * isqrt(size) + 4


@pytest.mark.parametrize("size", [2, 3, 7, 32])
def test_the_direct_algorithms_and_the_tree(size):
    layout, one = servers(size), Call(Operation.ALL_REDUCE, 5)
    assert cost(one, layout, Algorithm.MESH) == (1, 5 * (size - 1))
    assert cost(one, layout, Algorithm.NHR) == (2 * log2(size), 5 * log2(size))
    for operation in (Operation.BROADCAST, Operation.SCATTER):
        assert cost(Call(operation, 5), layout, Algorithm.STAR) == (1, 5 * (size - 1))
    for operation in (Operation.REDUCE, Operation.GATHER):
        assert cost(Call(operation, 5), layout, Algorithm.STAR) == (1, 5)
    assert cost(Call(Operation.BROADCAST, 5), layout, Algorithm.RING) == (min(size - 1, 2), 5)
    assert cost(Call(Operation.BARRIER), layout, Algorithm.NB) == (log2(size), 0)
    exchange = Call(Operation.ALL_TO_ALL, 5 * size, 1, 0, (5,) * size, (5,) * size)
    assert cost(exchange, layout, Algorithm.PAIRWISE) == (size - 1, 5 * (size - 1))
    assert cost(exchange, layout, Algorithm.MESH) == (1, 5 * (size - 1))


@pytest.mark.parametrize(("count", "ranks"), [(2, 2), (3, 4), (5, 3), (8, 8)])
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


@st.composite
def hierarchies(draw):
    pods = draw(
        st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=4), min_size=1, max_size=3)
    )
    homes = [(p, s) for p, pod in enumerate(pods) for s, n in enumerate(pod) for _ in range(n)]
    return Layout(draw(st.permutations(homes)))


@pytest.mark.parametrize("operation", Operation)
@settings(max_examples=40)
@given(layout=hierarchies(), data=st.data())
def test_over_random_hierarchies(operation, layout, data):
    names = st.sampled_from([Algorithm.NA, *(a for a in Algorithm if a.serves(operation))])
    asked = data.draw(names | st.builds(Choice, names, names, names))
    count = data.draw(st.integers(0, 5 if operation.has_blocks else 60))
    calls = calls_of(operation, layout.size, count, data.draw(st.integers(0, layout.size - 1)))
    limits = {name: data.draw(st.sampled_from([0, 1 << 20])) for name in SLICED}
    limits["MESSAGE"] = data.draw(st.sampled_from([3, 1 << 20]))
    with mock.patch.multiple(thresholds, **limits):
        prove(calls, layout, asked, in_place=operation.has_blocks and data.draw(st.booleans()))


@pytest.mark.parametrize("algorithm", [Algorithm.HD, Algorithm.NHR, Algorithm.NB])
def test_the_logarithmic_ones_at_1024_ranks(sliced, algorithm):
    layout = servers(1, 1024)
    prove(calls_of(Operation.ALL_REDUCE, 1024, 5), layout, algorithm)
    prove(calls_of(Operation.BARRIER, 1024, 0), layout, algorithm)


@pytest.mark.parametrize("fault", ["lost", "twice", "stuck"])
def test_the_checker_finds_faults(sliced, fault):
    calls, layout = calls_of(Operation.ALL_REDUCE, 3, 3), servers(3)
    choice = Choice(across_servers=Algorithm.RING)
    schedules = [planner.schedule(call, layout, choice, rank) for rank, call in enumerate(calls)]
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
