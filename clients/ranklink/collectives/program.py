"""Writes a schedule as the tables that the native loop runs. See native/collective/program.h."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

from ranklink import _native
from ranklink.collectives.algorithms import Choice
from ranklink.collectives.coverage import Coverage
from ranklink.collectives.ownership import Interval
from ranklink.collectives.schedule import (
    Area,
    Combine,
    Copy,
    Divide,
    Place,
    Receive,
    Reduce,
    Round,
    Schedule,
    Send,
    Step,
)

_KINDS = (Send, Receive, Reduce, Copy, Combine, Divide)
_AFTER_NOTHING, _AFTER_RECEIVES, _AFTER_EVERYTHING = range(3)
_UNUSED = Place(Area.SCRATCH, 0)


def load(
    schedule: Schedule, choice: Choice, itemsize: int, ranks: Sequence[int]
) -> _native.Program:
    """`ranks` gives each member's rank in the job."""
    passes = []
    for rounds, repeats, stride in schedule.passes:
        table = array("q")
        for each in rounds:
            for step, after in zip(each.steps, _orders(each), strict=True):
                peer = ranks[step.peer] if isinstance(step, Send | Receive | Reduce) else 0
                table.extend((_KINDS.index(type(step)), after, peer, step.length * itemsize))
                places = [_UNUSED] * isinstance(step, Send) + _places(step) + [_UNUSED] * 2
                table.extend(n for area, start in places[:3] for n in (area, start * itemsize))
        passes.append((table, repeats, stride * itemsize))
    return _native.Program(passes, schedule.scratch * itemsize, choice.code)


def _places(step: Step) -> list[Place]:
    return [field for field in step if isinstance(field, Place)]


def _orders(turn: Round) -> list[int]:
    """A step waits for the receives before it only if it touches what they fill."""
    orders = []
    filling: dict[Area, Coverage] = defaultdict(Coverage)
    for step in turn.steps:
        spans = [
            (area, Interval(at, at + step.length)) for area, at in _places(step) if step.length
        ]
        must_wait = any(filling[area].touches(interval) for area, interval in spans)
        if must_wait:
            filling.clear()
        if spans and isinstance(step, Receive | Reduce):
            filling[spans[0][0]].add(spans[0][1])
        orders.append(_AFTER_RECEIVES if must_wait else _AFTER_NOTHING)
    return [_AFTER_EVERYTHING, *orders[1:]]
