"""Work that can be too long for one event. It runs in slices, and jobs take turns.

A piece of work is a generator that yields after each step. A slice is a run of steps. One job's
pieces run in order, one at a time, but any event may be handled between two steps.
"""

from collections import OrderedDict
from collections.abc import Generator, Iterator, Sequence
from typing import TypeVar, cast

T = TypeVar("T")
Steps = Generator[None, None, T]

# A step is about the cost of opening one channel, and a slice takes a few milliseconds.
STEPS_PER_SLICE = 32
# This many regions, ranks or other plain values cost about one step.
ITEMS_PER_STEP = 64


def chunks(items: Sequence[T], size: int = ITEMS_PER_STEP) -> Iterator[Sequence[T]]:
    return (items[at : at + size] for at in range(0, len(items), size))


def finish(steps: Steps[T]) -> T:
    """Takes all the steps at once."""
    while True:
        try:
            next(steps)
        except StopIteration as stop:
            return cast(T, stop.value)


class Work:
    def __init__(self) -> None:
        self._queues: OrderedDict[str, OrderedDict[Steps[None], None]] = OrderedDict()
        """By generation, in the order of their turns."""
        self._new: dict[str, None] = {}
        """The generations that had no work before this event."""
        self._paused: dict[str, set[int]] = {}
        """The paused generations, each with the congested connections that it waits for."""
        self._steps_left = 0

    @property
    def is_ready(self) -> bool:
        return any(generation not in self._paused for generation in self._queues)

    def add(self, generation: str, steps: Steps[None]) -> None:
        if generation not in self._queues:
            self._queues[generation] = OrderedDict()
            self._new[generation] = None
        self._queues[generation][steps] = None

    def discard(self, generation: str, steps: Steps[None]) -> None:
        queue = self._queues[generation]
        del queue[steps]
        if not queue:
            del self._queues[generation]

    def pause(self, generation: str, connection: int) -> None:
        self._paused.setdefault(generation, set()).add(connection)

    def resume(self, generation: str, connection: int) -> None:
        self._paused[generation].remove(connection)
        if not self._paused[generation]:
            del self._paused[generation]

    def spend(self, items: int) -> None:
        """Shortens the slice, after a step that had to handle many items at once."""
        self._steps_left -= items // ITEMS_PER_STEP

    def take_turn(self) -> None:
        """Gives the next slice to the job that has waited longest."""
        for generation in self._queues:
            if generation not in self._paused:
                self._queues.move_to_end(generation)
                self._new[generation] = None
                return

    def run_slice(self) -> Iterator[None]:
        """Yields after each step. Work that is short ends within the event that added it."""
        self._steps_left = STEPS_PER_SLICE
        while self._new and self._steps_left > 0:
            generation = next(iter(self._new))
            if generation not in self._queues or generation in self._paused:
                del self._new[generation]
                continue
            steps = next(iter(self._queues[generation]))
            try:
                next(steps)
            except StopIteration:
                self.discard(generation, steps)
            self._steps_left -= 1
            yield
        self._new.clear()
