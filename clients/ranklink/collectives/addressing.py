"""Turns exchanges into steps, by finding each interval of the vector in a rank's memory.

Inputs are never written. An element that does not belong in this rank's output is kept in scratch
memory, at the same offset as in the vector.
"""

from collections.abc import Iterator

from ranklink.collectives.compose import Exchange, Flow
from ranklink.collectives.coverage import Coverage
from ranklink.collectives.ownership import Interval
from ranklink.collectives.schedule import (
    Area,
    Call,
    Combine,
    Copy,
    Divide,
    Operation,
    Pointer,
    Receive,
    Reduce,
    Round,
    Send,
    Step,
)

_REDUCING = (Operation.ALL_REDUCE, Operation.REDUCE, Operation.REDUCE_SCATTER)


class Addresser:
    """For one pass, over `width` elements of the buffer or of each block, from `start` on."""

    def __init__(self, call: Call, rank: int, start: int, width: int) -> None:
        self._call, self._rank, self._start, self._width = call, rank, start, width
        self._gathers = call.operation in (Operation.ALL_GATHER, Operation.GATHER)
        has_no_output = call.operation in (Operation.REDUCE, Operation.GATHER) and rank != call.root
        self._has_output = not has_no_output
        self._written = Coverage()
        self._preparations: list[Step] = []
        self.scratch = 0

    def rounds(self, exchanges: list[Exchange]) -> list[Round]:
        rounds = []
        for exchange in exchanges:
            is_one_shot = any(flow.peer == self._rank for flow in exchange.receives)
            steps = list(self._one_shot(exchange) if is_one_shot else self._steps(exchange))
            rounds += [Round(self._preparations), Round(steps)]
            self._preparations = []
        rounds = [each for each in rounds if each.steps] or [Round([])]
        own = self._own()
        if self._has_output and self._source(own.start) != self._destination(own):
            # No other step touches the rank's own block, so it is copied during the first round.
            first = next((each for each in rounds if each.peers), rounds[0])
            first.steps.extend(self._copies(own))
        if self._has_output and self._call.operation in _REDUCING:
            rounds.append(Round([Divide(self._destination(own), self._width)]))
        return [each for each in rounds if each.steps]

    def _own(self) -> Interval:
        start = self._rank * self._width if self._call.operation.has_blocks else 0
        return Interval(start, start + self._width)

    def _in(self, area: Area, position: int, *, is_whole: bool) -> Pointer:
        block, offset = divmod(position, self._width)
        return Pointer(area, self._start + offset + is_whole * block * self._call.count)

    def _source(self, position: int) -> Pointer:
        area = Area.INPUT if self._call.operation.has_blocks else Area.OUTPUT
        return self._in(area, position, is_whole=not self._gathers)

    def _destination(self, interval: Interval) -> Pointer:
        own = self._own()
        if self._has_output and (self._gathers or own.start <= interval.start < own.end):
            return self._in(Area.OUTPUT, interval.start, is_whole=self._gathers)
        return self._in_scratch(interval)

    def _in_scratch(self, interval: Interval) -> Pointer:
        self.scratch = max(self.scratch, interval.end)
        return Pointer(Area.SCRATCH, interval.start)

    def _copies(self, interval: Interval) -> list[Step]:
        gaps = self._written.gaps(interval)
        self._written.add(interval)
        return [Copy(self._destination(gap), self._source(gap.start), gap.length) for gap in gaps]

    def _current(self, interval: Interval) -> Pointer:
        """Where this rank's latest values are. If some are still in the input, it copies those."""
        origin = self._source(interval.start)
        if not self._written.touches(interval) or origin == self._destination(interval):
            return origin
        self._preparations += self._copies(interval)
        return self._destination(interval)

    def _by_block(self, flows: list[Flow]) -> Iterator[Flow]:
        """Cuts flows at the edges of blocks, which need not be neighbours in memory."""
        for peer, (start, end) in flows:
            for block in range(start // self._width, (end - 1) // self._width + 1):
                edges = max(start, block * self._width), min(end, (block + 1) * self._width)
                yield Flow(peer, Interval(*edges))

    def _steps(self, exchange: Exchange) -> Iterator[Step]:
        for peer, interval in self._by_block(exchange.sends):
            yield Send(peer, self._current(interval), interval.length)
        for peer, interval in self._by_block(exchange.receives):
            target = self._destination(interval)
            if exchange.reduces:
                yield Reduce(peer, target, self._current(interval), interval.length)
            else:
                yield Receive(peer, target, interval.length)
            self._written.add(interval)

    def _one_shot(self, exchange: Exchange) -> Iterator[Step]:
        for peer, interval in exchange.sends:
            yield Send(peer, self._in_scratch(interval), interval.length)
        begun: set[Interval] = set()
        for peer, interval in exchange.receives:
            target, length = self._destination(interval), interval.length
            if peer == self._rank:
                self._preparations.append(Copy(self._in_scratch(interval), target, length))
                if interval in begun:
                    yield Combine(target, target, self._in_scratch(interval), length)
            elif interval in begun:
                yield Reduce(peer, target, target, length)
            else:
                yield Receive(peer, target, length)
            begun.add(interval)
