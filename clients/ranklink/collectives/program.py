"""Writes a schedule as the tables that the native loop runs."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

from ranklink import _native
from ranklink.collectives.algorithms import Choice
from ranklink.collectives.coverage import Coverage
from ranklink.collectives.in_segment import InSegment
from ranklink.collectives.ownership import Interval
from ranklink.collectives.schedule import (
    Area,
    Arrive,
    Await,
    Call,
    Combine,
    Copy,
    Divide,
    Pointer,
    Receive,
    Reduce,
    Round,
    Schedule,
    Send,
    Step,
)

_KINDS = (Send, Receive, Reduce, Copy, Combine, Divide, Arrive, Await)
_AFTER_NOTHING, _AFTER_RECEIVES, _AFTER_EVERYTHING = range(3)
_UNUSED = Pointer(Area.SCRATCH, 0)


def load(
    call: Call,
    choice: Choice,
    ranks: Sequence[int],
    full: Schedule,
    shortcut: Schedule | None,
    in_segment: InSegment | None,
) -> _native.Program:
    """`ranks` gives each member's rank in the job."""
    shortcut = shortcut or Schedule([])
    shared, variant = in_segment or (Schedule([]), 0)
    return _native.Program(
        passes=_tables(full, call.itemsize, ranks),
        shortcut=_tables(shortcut, call.itemsize, ranks),
        in_segment=_tables(shared, 1, ranks),
        variant=variant,
        scratch_bytes=full.scratch * call.itemsize,
        shortcut_scratch_bytes=shortcut.scratch * call.itemsize,
        algorithm=choice.code,
        has_even_splits=call.has_even_splits,
    )


def _tables(
    schedule: Schedule, itemsize: int, ranks: Sequence[int]
) -> list[tuple["array[int]", int, int]]:
    passes = []
    for rounds, repeats, stride in schedule.passes:
        table = array("q")
        for each in rounds:
            for step, after in zip(each.steps, _waits(each), strict=True):
                peer = ranks[step.peer] if isinstance(step, Send | Receive | Reduce) else 0
                table.extend((_KINDS.index(type(step)), after, peer, step.length * itemsize))
                pointers = [_UNUSED] * isinstance(step, Send) + _pointers(step) + [_UNUSED] * 3
                table.extend(n for area, start in pointers[:3] for n in (area, start * itemsize))
        passes.append((table, repeats, stride * itemsize))
    return passes


def _pointers(step: Step) -> list[Pointer]:
    return [field for field in step if isinstance(field, Pointer)]


def _waits(round_: Round) -> list[int]:
    """What each step waits for: the earlier receives, only if it touches memory that they fill."""
    waits = []
    filling: dict[Area, Coverage] = defaultdict(Coverage)
    for step in round_.steps:
        spans = [
            (area, Interval(at, at + step.length)) for area, at in _pointers(step) if step.length
        ]
        must_wait = any(filling[area].touches(interval) for area, interval in spans)
        if must_wait:
            filling.clear()
        if spans and isinstance(step, Receive | Reduce):
            filling[spans[0][0]].add(spans[0][1])
        waits.append(_AFTER_RECEIVES if must_wait else _AFTER_NOTHING)
    return [_AFTER_EVERYTHING, *waits[1:]]
