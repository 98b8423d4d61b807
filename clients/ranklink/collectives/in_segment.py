"""Schedules for a group on one node, whose members meet in a shared segment.

In each round a member fills its slot, arrives, awaits the others, and reads their slots. Positions
here are in bytes. Elements are reduced in the same order as by the mesh's messages, so a result
does not depend on which of the two has run.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from ranklink import _native
from ranklink.collectives import compose, ownership, patterns, scheduler, thresholds
from ranklink.collectives.algorithms import Algorithm, Choice
from ranklink.collectives.layout import Layout
from ranklink.collectives.ownership import Interval
from ranklink.collectives.schedule import (
    Area,
    Arrive,
    Await,
    Call,
    Copy,
    Divide,
    Operation,
    Pass,
    Pointer,
    Round,
    Schedule,
    Step,
    fold,
)

_LINE_BYTES = 128
_ROOM = (_native.SLOT_BYTES - _LINE_BYTES) // 4096 * 4096


class InSegment(NamedTuple):
    schedule: Schedule
    variant: int = 0
    """What the members must agree on besides the signature, or else they all use messages."""


class _Slice(NamedTuple):
    interval: Interval
    order: list[int]
    """The members whose elements are reduced, in order."""


def schedule(call: Call, layout: Layout, choice: Choice, rank: int) -> InSegment | None:
    """None if messages are the only way, or the quicker one."""
    if layout.top > 0 or not 1 < layout.size <= _native.MAX_SEGMENT_MEMBERS:
        return None
    if call.operation is Operation.BARRIER:
        return InSegment(Schedule([Pass([Round([Arrive(), Await()])])]))
    splits = {*call.out_splits, *call.in_splits} or {call.count}
    if choice.within_server is not Algorithm.MESH or len(splits) > 1:
        return None
    nbytes = splits.pop() * call.itemsize
    is_scatter = call.operation is Operation.SCATTER
    if nbytes == 0 or (is_scatter and nbytes * layout.size > thresholds.SCATTER_IN_SEGMENT):
        return None
    passes = _Planner(call, layout, choice, rank, nbytes).passes()
    return InSegment(Schedule(list(passes)), nbytes)


class _Planner:
    def __init__(self, call: Call, layout: Layout, choice: Choice, rank: int, nbytes: int) -> None:
        self._call, self._layout, self._choice = call, layout, choice
        self._rank, self._size, self._nbytes = rank, layout.size, nbytes
        self._is_root = rank == call.root
        self._others = patterns.mesh_order(self._size, rank)[1:]
        # The smallest payloads share the header's cache line, and the others start on a line.
        self._data_at = _native.SLOT_HEADER_BYTES if nbytes < _LINE_BYTES else _LINE_BYTES
        self._block_room = _ROOM // (self._size - 1) // _LINE_BYTES * _LINE_BYTES

    def passes(self) -> Iterator[Pass]:
        match self._call.operation:
            case Operation.ALL_REDUCE | Operation.REDUCE:
                width = scheduler.pass_width(self._call, self._layout, self._choice)
                return self._cut(width * self._call.itemsize, self._reduce)
            case Operation.BROADCAST:
                return self._cut(_ROOM, self._broadcast)
            case Operation.ALL_GATHER | Operation.GATHER:
                return self._cut(_ROOM, self._gather)
            case Operation.SCATTER:
                return self._cut(self._block_room, self._scatter)
            case Operation.REDUCE_SCATTER:
                return self._cut(self._block_room, self._reduce_scatter)
            case _:
                return self._cut(self._block_room, self._all_to_all)

    def _cut(self, width: int, steps: Callable[[int, int], Iterator[Step]]) -> Iterator[Pass]:
        for start, length, repeats in scheduler.cut_passes(self._nbytes, width):
            yield Pass([Round(list(steps(start, length)))], repeats, length)

    def _slot(self, member: int, at: int = 0) -> Pointer:
        return Pointer(Area.SLOTS, member * _native.SLOT_BYTES + self._data_at + at)

    def _own_slot(self, at: int = 0) -> Pointer:
        """For the next round."""
        return Pointer(Area.NEXT_SLOTS, self._slot(self._rank, at).start)

    def _place(self, sender: int, receiver: int, length: int) -> int:
        """Of the receiver's block in the sender's slot."""
        return (receiver - (receiver > sender)) * length

    def _block(self, area: Area, member: int, start: int) -> Pointer:
        return Pointer(area, member * self._nbytes + start)

    def _broadcast(self, start: int, length: int) -> Iterator[Step]:
        buffer = Pointer(Area.OUTPUT, start)
        if self._is_root:
            yield Copy(self._own_slot(), buffer, length)
        yield from (Arrive(), Await())
        if not self._is_root:
            yield Copy(buffer, self._slot(self._call.root), length)

    def _gather(self, start: int, length: int) -> Iterator[Step]:
        part, is_for_all = Pointer(Area.INPUT, start), self._call.operation is Operation.ALL_GATHER
        if is_for_all or not self._is_root:
            yield Copy(self._own_slot(), part, length)
        yield Arrive()
        if is_for_all or self._is_root:
            yield Copy(self._block(Area.OUTPUT, self._rank, start), part, length)
        yield Await()
        for member in self._others if is_for_all or self._is_root else ():
            yield Copy(self._block(Area.OUTPUT, member, start), self._slot(member), length)

    def _deal(self, start: int, length: int) -> Iterator[Step]:
        for member in self._others:
            target = self._own_slot(self._place(self._rank, member, length))
            yield Copy(target, self._block(Area.INPUT, member, start), length)

    def _dealt(self, sender: int, length: int) -> Pointer:
        return self._slot(sender, self._place(sender, self._rank, length))

    def _scatter(self, start: int, length: int) -> Iterator[Step]:
        part = Pointer(Area.OUTPUT, start)
        if self._is_root:
            yield from self._deal(start, length)
            yield Arrive()
            yield Copy(part, self._block(Area.INPUT, self._rank, start), length)
            yield Await()
        else:
            yield from (Arrive(), Await())
            yield Copy(part, self._dealt(self._call.root, length), length)

    def _all_to_all(self, start: int, length: int) -> Iterator[Step]:
        yield from self._deal(start, length)
        yield Arrive()
        target, source = (self._block(a, self._rank, start) for a in (Area.OUTPUT, Area.INPUT))
        yield from (Copy(target, source, length), Await())
        for member in self._others:
            yield Copy(self._block(Area.OUTPUT, member, start), self._dealt(member, length), length)

    def _reduce_scatter(self, start: int, length: int) -> Iterator[Step]:
        yield from self._deal(start, length)
        yield from (Arrive(), Await())
        part, own = Pointer(Area.OUTPUT, start), self._block(Area.INPUT, self._rank, start)
        yield from fold(part, [own, *(self._dealt(each, length) for each in self._others)], length)
        yield Divide(part, length)

    def _reduce(self, start: int, length: int) -> Iterator[Step]:
        """Covers one pass of the schedule by messages, since its slices set the order."""
        has_output = self._call.operation is Operation.ALL_REDUCE or self._is_root
        slices = self._slices(start, length)
        # Two members would move as many bytes in slices, and in two rounds.
        if len(slices) == 1 or self._size == 2 or length <= thresholds.UNSLICED_IN_SEGMENT:
            for at in range(start, start + length, _ROOM):
                part = Interval(at, min(at + _ROOM, start + length))
                yield from self._reduce_whole(part, slices, has_output=has_output)
        else:
            longest = max(each.interval.length for each in slices)
            for at in range(0, longest, self._block_room):
                parts = [_within(each.interval, at, self._block_room) for each in slices]
                yield from self._reduce_in_slices(parts, has_output=has_output)
        if has_output:
            yield Divide(Pointer(Area.OUTPUT, start), length)

    def _slices(self, start: int, length: int) -> list[_Slice]:
        call, size = self._call, self._size
        whole = Interval(start, start + length)
        if compose.is_one_shot(call, Algorithm.MESH, size):
            return [_Slice(whole, list(range(size)))]
        if compose.moves_whole(call, Algorithm.MESH, size):
            return [_Slice(whole, patterns.mesh_order(size, call.root))]
        count = length // call.itemsize
        edges = ownership.cut(Interval(0, count), size, compose.grain_of(call))
        return [
            _Slice(
                Interval(start + low * call.itemsize, start + high * call.itemsize),
                patterns.mesh_order(size, owner),
            )
            for owner, (low, high) in enumerate(pairwise(edges))
        ]

    def _reduce_whole(
        self, part: Interval, slices: list[_Slice], *, has_output: bool
    ) -> Iterator[Step]:
        """Each member that has an output reduces all of the part, in one round."""
        # A buffer can be reduced in place if it is one of the first two operands.
        is_in_place = all(self._rank in each.order[:2] for each in slices)
        if self._call.operation is Operation.ALL_REDUCE or not (has_output and is_in_place):
            yield Copy(self._own_slot(), Pointer(Area.OUTPUT, part.start), part.length)
        yield from (Arrive(), Await())
        for interval, order in slices if has_output else ():
            low, high = max(interval.start, part.start), min(interval.end, part.end)
            target = Pointer(Area.OUTPUT, low)
            operands = [
                target
                if is_in_place and member == self._rank
                else self._slot(member, low - part.start)
                for member in order
            ]
            yield from fold(target, operands, high - low) if low < high else ()

    def _reduce_in_slices(self, parts: list[Interval], *, has_output: bool) -> Iterator[Step]:
        """Each member reduces its own part in one round, and passes the result on in the next."""
        rank, room = self._rank, self._block_room
        buffers = [Pointer(Area.OUTPUT, part.start) for part in parts]
        for member in self._others:
            target = self._own_slot(self._place(rank, member, room))
            yield Copy(target, buffers[member], parts[member].length)
        yield from (Arrive(), Await())
        operands = [buffers[rank], *(self._dealt(member, room) for member in self._others)]
        result = buffers[rank] if has_output else self._own_slot()
        yield from fold(result, operands, parts[rank].length)
        if self._call.operation is Operation.ALL_REDUCE:
            yield Copy(self._own_slot(), result, parts[rank].length)
        yield from (Arrive(), Await())
        for member in self._others if has_output else ():
            yield Copy(buffers[member], self._slot(member), parts[member].length)


def _within(interval: Interval, offset: int, limit: int) -> Interval:
    start = min(interval.start + offset, interval.end)
    return Interval(start, min(start + limit, interval.end))
