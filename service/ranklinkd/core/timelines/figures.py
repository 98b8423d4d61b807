"""Turns a sample into each rank's figures, and decides who is a straggler."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from heapq import nlargest

from ranklink.spans import ENTRY, Span, parse
from ranklinkd.core.records.timelines import Measurement, RankFigures, RankTrace, Straggler, Trace
from ranklinkd.core.timelines.lateness import Lateness, lateness
from ranklinkd.core.timelines.slow_links import slow_links
from ranklinkd.core.timelines.tracks import Track
from ranklinkd.core.work import ITEMS_PER_STEP, Steps

# A straggler is at least this late, and costs the others at least this share of their time.
_MIN_LATE_SECONDS = 0.001
_MIN_LOST_SHARE = 0.03
# A rank that waits for a core for this share of the time is on crowded cores.
_CROWDED_SHARE = 0.05


def measure(trace: Trace, tracks: Mapping[int, Track]) -> Steps[Measurement]:
    spans: dict[int, list[Span]] = {}
    rates, queued = [], defaultdict[str, list[float]](list)
    for rank in trace.ranks:
        rates.append(_rates(rank, tracks.get(rank.rank)))
        queued[rank.node].append(rates[-1].cpu_wait_share or 0.0)
        own = spans[rank.rank] = []
        for piece in rank.spans:
            for at in range(0, len(piece), step := ITEMS_PER_STEP * ENTRY.size):
                own += parse(piece[at : at + step], rank.origin)
                yield
        yield
    late = yield from lateness(spans)
    crowded = {n for n, shares in queued.items() if nlargest(2, [*shares, 0])[1] > _CROWDED_SHARE}
    least_queued = min(
        (it.cpu_wait_share for it in rates if it.cpu_wait_share is not None), default=0
    )
    ranks, stragglers = [], []
    for figures in rates:
        if groups := late.get(figures.rank):
            # Where ranks take turns on cores, the scheduler decides who comes last.
            excused = (figures.cpu_wait_share or 0) - least_queued if figures.node in crowded else 0
            costly = _costly(groups, excused)
            late_ms = 1e3 * max(each.seconds for each in costly or groups)
            figures = replace(figures, late_ms=late_ms)
            if costly:
                stragglers.append(Straggler(figures.rank, figures.node, late_ms))
        ranks.append(figures)
        yield
    stragglers.sort(key=lambda straggler: -straggler.late_ms)
    links = yield from slow_links(trace, spans)
    return Measurement(trace.job, trace.seconds, tuple(ranks), tuple(stragglers), tuple(links))


def _costly(groups: Sequence[Lateness], excused: float) -> list[Lateness]:
    least_share = _MIN_LOST_SHARE + max(excused, 0)
    return [it for it in groups if it.seconds >= _MIN_LATE_SECONDS and it.share >= least_share]


def _rates(rank: RankTrace, track: Track | None) -> RankFigures:
    if track is None or not track.seconds > 0:
        return RankFigures(rank.rank, rank.node, rank.pid, rank.state)

    def rate(counter: str) -> float:
        rise: float = getattr(track.last, counter) - getattr(track.first, counter)
        return max(rise, 0) / track.seconds

    return RankFigures(
        rank.rank,
        rank.node,
        rank.pid,
        rank.state,
        operations_per_second=rate("operations"),
        bytes_out_per_second=rate("bytes_out"),
        bytes_in_per_second=rate("bytes_in"),
        wait_share=min(rate("waited"), 1.0),
        cpu_wait_share=min(rate("queued"), 1.0),
    )
