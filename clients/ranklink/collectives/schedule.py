"""What one rank does in a collective. Positions and counts are in elements."""

from dataclasses import dataclass
from enum import IntEnum, StrEnum
from functools import cached_property
from typing import NamedTuple


class Operation(StrEnum):
    """An operation's position here is its number on the wire, so add new ones at the end."""

    BARRIER = "barrier"
    ALL_REDUCE = "all_reduce"
    REDUCE = "reduce"
    BROADCAST = "broadcast"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    GATHER = "gather"
    SCATTER = "scatter"
    ALL_TO_ALL = "all_to_all"

    @cached_property
    def is_rooted(self) -> bool:
        return self in (self.REDUCE, self.BROADCAST, self.GATHER, self.SCATTER)

    @cached_property
    def has_blocks(self) -> bool:
        """Whether its larger buffer has one block for each rank."""
        return self in (self.ALL_GATHER, self.REDUCE_SCATTER, self.GATHER, self.SCATTER)


@dataclass(frozen=True, slots=True)
class Call:
    operation: Operation
    count: int = 0
    """The elements of the buffer or, where there are blocks, of one block."""
    itemsize: int = 1
    root: int = 0
    out_splits: tuple[int, ...] = ()
    in_splits: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return self.count * self.itemsize

    @property
    def has_even_splits(self) -> bool:
        """Whether it is an all-to-all in which this rank's blocks all have one length."""
        return len({*self.out_splits, *self.in_splits}) == 1


class Area(IntEnum):
    """Which memory a step uses. An operation that works in place has no input."""

    INPUT = 0
    OUTPUT = 1
    SCRATCH = 2
    SLOTS = 3
    """In a group's segment, those of the round in which the members have last met."""
    NEXT_SLOTS = 4


class Pointer(NamedTuple):
    area: Area
    start: int


Place = Pointer  # Its name in the first release.


class Send(NamedTuple):
    peer: int
    source: Pointer
    length: int


class Receive(NamedTuple):
    peer: int
    target: Pointer
    length: int


class Reduce(NamedTuple):
    """target = operand ⊕ what the peer sends"""

    peer: int
    target: Pointer
    operand: Pointer
    length: int


class Copy(NamedTuple):
    target: Pointer
    source: Pointer
    length: int


class Combine(NamedTuple):
    """target = left ⊕ right"""

    target: Pointer
    left: Pointer
    right: Pointer
    length: int


class Divide(NamedTuple):
    """Turns sums into averages, if that is the reduction."""

    target: Pointer
    length: int


class Arrive(NamedTuple):
    """In a segment: shows the others that this member has filled its next slot."""

    length: int = 0


class Await(NamedTuple):
    """In a segment: waits until all have arrived."""

    length: int = 0


Step = Send | Receive | Reduce | Copy | Combine | Divide | Arrive | Await


def fold(target: Pointer, operands: list[Pointer], length: int) -> list[Step]:
    """Reduces two or more operands into the target, from the left."""
    lefts = [operands[0], *[target] * (len(operands) - 2)]
    return [Combine(target, *pair, length) for pair in zip(lefts, operands[1:], strict=True)]


class Round(NamedTuple):
    """Steps that start when the previous round has ended.

    The sends come first and run concurrently, and no step writes what they read. The other steps
    take effect in order. Messages between two ranks are matched in order.
    """

    steps: list[Step]

    @property
    def peers(self) -> set[int]:
        return {step.peer for step in self.steps if isinstance(step, Send | Receive | Reduce)}


class Pass(NamedTuple):
    """Rounds that are run `repeats` times, each `stride` further along the input and the output."""

    rounds: list[Round]
    repeats: int = 1
    stride: int = 0


class Schedule(NamedTuple):
    passes: list[Pass]
    scratch: int = 0

    @property
    def peers(self) -> set[int]:
        return {peer for each in self.passes for one in each.rounds for peer in one.peers}
