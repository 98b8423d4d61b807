"""Runs every rank's schedule on symbols, to prove what it does for any data.

An element's value is the tree of the reductions that made it, whose leaves are (rank, position).
Equal trees are the same object, so equal values are bit-identical on every rank. A send ends only
when it has been received, which is the worst that a transport may do.
"""

from collections import defaultdict, deque

from ranklink.collectives.schedule import (
    Area,
    Combine,
    Copy,
    Divide,
    Operation,
    Pointer,
    Receive,
    Reduce,
    Send,
)


class Value:
    """`ranks` has a bit for each rank whose element at `position` is in it."""

    __slots__ = ("is_divided", "order", "position", "ranks")

    def __init__(self, ranks, position, is_divided=False, order=None):
        self.ranks, self.position, self.is_divided = ranks, position, is_divided
        self.order = order or ranks
        """A hash of the tree, which is the same in every machine."""


class Machine:
    def __init__(self, calls, schedules, *, in_place=False):
        """With `in_place`, a rank's part is its own block of the whole."""
        self.calls, self.size, self._in_place = calls, len(calls), in_place
        self._schedules = schedules
        self._lengths = [*map(self._lengths_at, range(self.size))]
        self._made = {}
        self._wires = defaultdict(deque)
        self._memory = [{} for _ in calls]
        self._unsent = [0] * self.size
        self._heard = [1 << rank for rank in range(self.size)]
        self._ready = deque(range(self.size))

    def run(self):
        runners = {rank: self._run(rank) for rank in range(self.size)}
        while self._ready:
            rank = self._ready.popleft()
            if rank in runners and next(runners[rank], True):
                del runners[rank]
        assert not runners, f"deadlock among ranks {sorted(runners)}"
        assert not any(self._wires.values())
        everyone = (1 << self.size) - 1
        assert self._heard == [everyone] * self.size, "a rank could miss a mismatch"
        for rank in range(self.size):
            self._check_result(rank)
        if self.calls[0].operation is Operation.ALL_REDUCE:
            results = {tuple(self._output(rank)) for rank in range(self.size)}
            assert len(results) == 1, "the ranks reduce in different orders"
        return self

    def orders(self):
        return [[value.order for value in self._output(rank)] for rank in range(self.size)]

    def _lengths_at(self, rank):
        """Of the input and the output."""
        call = self.calls[rank]
        part, whole, is_root = call.count, call.count * self.size, rank == call.root
        return {
            Operation.ALL_GATHER: (part, whole),
            Operation.REDUCE_SCATTER: (whole, part),
            Operation.GATHER: (part, whole * is_root),
            Operation.SCATTER: (whole * is_root, part),
            Operation.ALL_TO_ALL: (sum(call.in_splits), sum(call.out_splits)),
        }.get(call.operation, (0, part))

    def _cells(self, rank, pointer, length, shift):
        area, start = pointer
        start += shift * (area is not Area.SCRATCH)
        inputs, outputs = self._lengths[rank]
        limit = (inputs, outputs, self._schedules[rank].scratch)[area]
        assert 0 <= start <= start + length <= limit, f"rank {rank} overruns {pointer}"
        if self._in_place and area is not Area.SCRATCH and inputs and outputs:
            is_part = limit < max(inputs, outputs)
            area, start = "both", start + is_part * rank * self.calls[rank].count
        return [(area, at) for at in range(start, start + length)]

    def _load_inputs(self, rank):
        inputs, outputs = self._lengths[rank]
        operation = self.calls[rank].operation
        is_in_place = not operation.has_blocks and operation is not Operation.ALL_TO_ALL
        area, length = (Area.OUTPUT, outputs) if is_in_place else (Area.INPUT, inputs)
        for position, cell in enumerate(self._cells(rank, Pointer(area, 0), length, 0)):
            self._memory[rank][cell] = Value(1 << rank, position)

    def _run(self, rank):
        self._load_inputs(rank)
        for rounds, repeats, stride in self._schedules[rank].passes:
            for repeat in range(repeats):
                for turn in rounds:
                    yield from self._round(rank, turn, repeat * stride)

    def _round(self, rank, turn, shift):
        memory, call = self._memory[rank], self.calls[rank]
        lent = set()
        assert turn.steps == sorted(turn.steps, key=lambda step: not isinstance(step, Send))

        def read(pointer):
            return [memory[cell] for cell in self._cells(rank, pointer, step.length, shift)]

        for step in turn.steps:
            if isinstance(step, Send):
                lent.update(self._cells(rank, step.source, step.length, shift))
                self._wires[rank, step.peer].append((read(step.source), self._heard[rank]))
                self._unsent[rank] += 1
                self._ready.append(step.peer)
                continue
            if isinstance(step, Receive | Reduce):
                while not self._wires[step.peer, rank]:
                    yield
                values, heard = self._wires[step.peer, rank].popleft()
                self._heard[rank] |= heard
                self._unsent[step.peer] -= 1
                self._ready.append(step.peer)
                assert len(values) == step.length, f"ranks {step.peer} and {rank} differ in size"
            match step:
                case Reduce():
                    values = list(map(self._combine, read(step.operand), values))
                case Combine():
                    values = list(map(self._combine, read(step.left), read(step.right)))
                case Copy():
                    values = read(step.source)
                case Divide():
                    values = list(map(self._divide, read(step.target)))
            is_read_only = step.target.area is Area.INPUT or (
                step.target.area is Area.OUTPUT
                and call.operation
                is (Operation.BROADCAST if rank == call.root else Operation.REDUCE)
            )
            assert not is_read_only, f"rank {rank} writes what it may only read: {step}"
            cells = self._cells(rank, step.target, step.length, shift)
            for cell, value in zip(cells, values, strict=True):
                assert cell not in lent or memory[cell] is value, f"{step} spoils a send"
                memory[cell] = value
        while self._unsent[rank]:
            yield

    def _combine(self, left, right):
        assert left.position == right.position
        assert not left.ranks & right.ranks, "a contribution arrives twice"
        assert not left.is_divided
        assert not right.is_divided
        order = hash((left.order, right.order))
        value = Value(left.ranks | right.ranks, left.position, order=order)
        return self._made.setdefault((left, right), value)

    def _divide(self, value):
        assert not value.is_divided
        return self._made.setdefault(value, Value(value.ranks, value.position, True, value.order))

    def _output(self, rank):
        cells = self._cells(rank, Pointer(Area.OUTPUT, 0), self._lengths[rank][1], 0)
        return [self._memory[rank][cell] for cell in cells]

    def _check_result(self, rank):
        found = [(value.ranks, value.position, value.is_divided) for value in self._output(rank)]
        assert found == list(self._expected(rank)), f"rank {rank} has the wrong result"

    def _expected(self, rank):
        call, everyone = self.calls[rank], (1 << self.size) - 1
        positions, own = range(call.count), range(rank * call.count, (rank + 1) * call.count)
        match call.operation:
            case Operation.REDUCE if rank != call.root:
                yield from ((1 << rank, at, False) for at in positions)
            case Operation.ALL_REDUCE | Operation.REDUCE:
                yield from ((everyone, at, True) for at in positions)
            case Operation.BROADCAST:
                yield from ((1 << call.root, at, False) for at in positions)
            case Operation.REDUCE_SCATTER:
                yield from ((everyone, at, True) for at in own)
            case Operation.SCATTER:
                yield from ((1 << call.root, at, False) for at in own)
            case Operation.GATHER if rank != call.root:
                return
            case Operation.ALL_GATHER | Operation.GATHER:
                yield from ((1 << r, at, False) for r in range(self.size) for at in positions)
            case Operation.ALL_TO_ALL:
                for source, theirs in enumerate(self.calls):
                    start = sum(theirs.in_splits[:rank])
                    yield from (
                        (1 << source, start + n, False) for n in range(call.out_splits[source])
                    )
