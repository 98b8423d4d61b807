"""How late each rank comes to collectives. It compares durations only, and so no two clocks.

A late rank spends less time in a collective than the other members, and more time on its own before
it. Both must hold: a rank that a slow link or another group has held up shows only the first.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from statistics import median_low
from typing import NamedTuple

from ranklink.spans import Span
from ranklinkd.core.work import ITEMS_PER_STEP, Steps

# A sample is cut into parts, and only what shows in nearly all of them counts.
_PARTS, _MIN_PARTS = 10, 5
_EXCEPTED_SHARE_OF_PARTS = 0.2


class Lateness(NamedTuple):
    seconds: float
    """At a typical collective that the rank is late for."""
    share: float
    """The share of the time that the others lose to it, in nearly all parts of the sample."""


class _Visit(NamedTuple):
    """Times of one rank at one collective."""

    inside: float
    alone: float
    """From the end of the group's previous collective, less the time in other operations."""
    period: float


def lateness(spans: Mapping[int, Sequence[Span]]) -> Steps[dict[int, list[Lateness]]]:
    """For each rank, a value for each of its groups that has ended enough collectives."""
    groups: defaultdict[int, defaultdict[int, dict[int, _Visit]]]
    groups = defaultdict(lambda: defaultdict(dict))
    for rank, own in spans.items():
        for count, (span, visit) in enumerate(_visits(own)):
            if visit:
                groups[span.context][rank][span.tag] = visit
            if count % ITEMS_PER_STEP == 0:
                yield
    found = defaultdict(list)
    for members in groups.values():
        for rank, late in (yield from _in_group(members)).items():
            found[rank].append(late)
        yield
    return found


def _visits(spans: Sequence[Span]) -> Iterator[tuple[Span, _Visit | None]]:
    """Yields every operation, in the order of their ends."""
    busy, busy_until = 0.0, -math.inf
    previous: dict[int, tuple[Span, float]] = {}
    for span in spans:
        if span.is_step:
            continue
        visit = None
        before, busy_then = previous.get(span.context, (None, 0.0))
        if span.is_collective and before and before.tag < span.tag and not span.has_failed:
            gap = span.start - before.end
            # The gap is negative if the call was made while the previous one still ran.
            alone = gap - min(busy - busy_then, max(gap, 0.0))
            visit = _Visit(span.end - span.start, alone, span.end - before.end)
        # An operation that ran across another's end was in the background.
        if span.start >= busy_until:
            busy += span.end - span.start
        busy_until = span.end
        if span.is_collective:
            previous[span.context] = span, busy
        yield span, visit


def _in_group(members: Mapping[int, Mapping[int, _Visit]]) -> Steps[dict[int, Lateness]]:
    numbers = sorted(set.intersection(*map(set, members.values())))
    parts = min(len(numbers), _PARTS)
    if len(members) < 2 or parts < _MIN_PARTS:
        return {}
    in_parts = defaultdict(list)
    for part in range(parts):
        rows = []
        for number in numbers[part * len(numbers) // parts : (part + 1) * len(numbers) // parts]:
            inside, alone, period = zip(*(each[number] for each in members.values()), strict=True)
            saved = _above_others([-seconds for seconds in inside])
            rows.append(list(map(_Visit, saved, _above_others(alone), period)))
            yield
        for rank, *excesses in zip(members, *rows, strict=True):
            in_parts[rank].append(_in_part(excesses))
            yield
    excepted = int(parts * _EXCEPTED_SHARE_OF_PARTS - 0.5)
    return {
        rank: Lateness(
            median_low(each.seconds for each in own), sorted(each.share for each in own)[excepted]
        )
        for rank, own in in_parts.items()
    }


def _above_others(values: Sequence[float]) -> list[float]:
    """Each value, less the median of the others."""
    middle = (len(values) - 2) // 2
    low, high = sorted(values)[middle : middle + 2]
    return [value - (low if value > low else high) for value in values]


def _in_part(excesses: Sequence[_Visit]) -> Lateness:
    """In each, `inside` is how much less than the others, and `alone` how much more."""
    saved, alone, period = map(sum, zip(*excesses, strict=True))
    if (lost := min(saved, alone)) <= 0 or period <= 0:
        return Lateness(0.0, 0.0)
    # Weighted by size, since a step may have many collectives of which only one is late.
    sizes = sorted(each.inside for each in excesses if each.inside > 0)
    totals = list(accumulate(sizes))
    typical = next(s for s, total in zip(sizes, totals, strict=True) if total >= totals[-1] / 2)
    return Lateness(min(typical, lost), lost / period)
