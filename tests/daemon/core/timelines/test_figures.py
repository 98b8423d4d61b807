"""Who is a straggler, and which link is slow, from made-up timelines."""

from random import Random

import pytest

from ranklink.spans import ENTRY, OPERATIONS
from ranklinkd.core.records.timelines import RankTrace, Reading, Trace
from ranklinkd.core.timelines.figures import measure
from ranklinkd.core.timelines.tracks import Clock, Track
from ranklinkd.core.work import finish

SIZE = 4


def sample(extra, *, collectives=1, slow=None, queued=(0,) * SIZE, one_node=False):
    """40 steps of 50 ms and `extra(rank, step)`. Ranks have their own clocks, and form a ring."""
    entries, now = [b""] * SIZE, [0.0] * SIZE

    def add(rank, operation, start, end, number, peer=-1):
        times = (round(1e9 * (1000 * (rank + 1) + time)) for time in (start, end))
        kind = OPERATIONS.index(operation)
        entries[rank] += ENTRY.pack(0, *times, 0, number, 1 << 20, peer, kind, False, peer >= 0)

    for number in range(40 * collectives):
        step, within = divmod(number, collectives)
        came = [at + 0.05 / collectives + (not within) * extra(r, step) for r, at in enumerate(now)]
        for rank in range(SIZE):
            source = (rank - 1) % SIZE
            now[rank] = max(came) + (0.04 if source == slow else 0.0005)
            add(rank, "send", max(came), max(came), number, (rank + 1) % SIZE)
            add(rank, "recv", came[rank], now[rank], number, source)
            add(rank, "all_reduce", came[rank], now[rank], number)
    return measured(entries, queued, one_node)


def measured(entries, queued=(0,) * SIZE, one_node=False):
    ranks = tuple(
        RankTrace(r, "node" if one_node else f"node{r}", 1, "running", (own,), 0, 1000 * (r + 1))
        for r, own in enumerate(entries)
    )
    tracks = {
        rank: Track(Clock(), Reading(rank, 1), Reading(rank, 1, queued=2 * share), 0, 2)
        for rank, share in enumerate(queued)
    }
    return finish(measure(Trace("job", 2, ranks), tracks))


def named(result):
    return [(each.rank, round(each.late_ms)) for each in result.stragglers]


@pytest.mark.parametrize("collectives", [1, 3, 10])
def test_a_rank_that_is_late_once_a_step_is_named_and_no_link_is(collectives):
    result = sample(lambda rank, _: 0.005 * (rank == 2), collectives=collectives)
    assert (named(result), result.slow_links) == ([(2, 5)], ())


def test_the_worst_comes_first():
    assert named(sample(lambda rank, _: (0, 0.005, 0, 0.02)[rank])) == [(3, 20), (1, 5)]


@pytest.mark.parametrize("seed", range(20))
def test_noise_names_nobody_and_hides_nobody(seed):
    random = Random(seed)
    assert named(sample(lambda *_: random.uniform(0, 0.02))) == []
    noisy = sample(lambda rank, _: random.uniform(0, 0.002) + 0.005 * (rank == 1))
    assert [each.rank for each in noisy.stragglers] == [1]


def test_one_long_pause_makes_no_straggler():
    assert named(sample(lambda rank, step: 0.5 * ((rank, step) == (1, 7)))) == []


def test_a_slow_link_is_named_and_not_the_rank_that_it_makes_late():
    result = sample(lambda *_: 0, slow=1)
    assert named(result) == []
    [link] = result.slow_links
    assert (link.from_node, link.to_node) == ("node1", "node2")
    assert link.bytes_per_second == pytest.approx((1 << 20) / 0.04, rel=0.01)


def test_waiting_for_a_core_is_an_excuse_only_where_ranks_take_turns():
    def with_queued(*shares):
        return named(sample(lambda rank, _: 0.005 * (rank == 2), queued=shares, one_node=True))

    assert with_queued(0.3, 0.3, 0.4, 0.3) == []
    assert with_queued(0.3, 0.3, 0.3, 0.3) == with_queued(0, 0, 0.1, 0) == [(2, 5)]


@pytest.mark.parametrize("seed", range(20))
def test_any_entries_give_an_answer(seed):
    random = Random(seed)

    def entry():
        start, end, nbytes = random.choices([0, 1, 10**12, 2**64 - 1], k=3)
        tag, peer, kind = random.randrange(8), random.randrange(-1, 5), random.choice([0, 1, 6, 99])
        return ENTRY.pack(0, start, end, 0, tag, nbytes, peer, kind, False, random.random() < 0.4)

    result = measured([b"".join(entry() for _ in range(400)) for _ in range(SIZE)])
    assert len(result.ranks) == SIZE
