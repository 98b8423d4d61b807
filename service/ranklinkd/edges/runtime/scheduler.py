"""Runs the edges' long work in slices, so that no caller monopolizes the event loop.

Work waits in a queue, such as one rank's, and each queue has an owner, such as a user. Owners take
turns, and so do the queues of each owner. The work in one queue runs in order.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any, TypeVar

from ranklinkd.core.work import Steps

T = TypeVar("T")
_Queue = deque[tuple[Steps[Any], asyncio.Future[Any]]]

# A gRPC call needs about ten turns of the loop, so each turn must be short.
_SECONDS_PER_TURN = 0.001
_SLICE_SECONDS = _SECONDS_PER_TURN / 2
_PAUSE = 0.003


class Scheduler:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._owners: OrderedDict[Hashable, OrderedDict[Hashable, _Queue]] = OrderedDict()
        self._spent = 0.0
        """Seconds that `start` has spent running work in this turn of the loop."""
        self._is_scheduled = False
        self._grpc_active_at = 0.0

    def note_grpc_activity(self) -> None:
        """Spaces the slices out for a moment, since gRPC works off a backlog one step a turn."""
        self._grpc_active_at = perf_counter()

    def soon(self, take_slice: Callable[[], None]) -> asyncio.Handle:
        if perf_counter() - self._grpc_active_at < _PAUSE:
            return self._loop.call_later(_PAUSE, take_slice)
        return self._loop.call_soon(take_slice)

    def start(self, owner: Hashable, queue: Hashable, steps: Steps[T]) -> asyncio.Future[T]:
        """Runs a first slice at once if this turn has time left. Cancelling drops the rest."""
        future: asyncio.Future[T] = self._loop.create_future()
        queues = self._owners.get(owner)
        is_first = not queues or queue not in queues
        pending = self._owners.setdefault(owner, OrderedDict()).setdefault(queue, deque())
        pending.append((steps, future))
        if is_first and self._spent < _SECONDS_PER_TURN:
            began = perf_counter()
            if not self._spent:
                self._loop.call_soon(self._reset_spent)
            self._run(owner, queue, began + _SLICE_SECONDS)
            self._spent += perf_counter() - began
        elif is_first:
            # New work goes first, since most work needs only one slice.
            self._owners[owner].move_to_end(queue, last=False)
        self._schedule_turn()
        return future

    def _reset_spent(self) -> None:
        self._spent = 0.0

    def _schedule_turn(self) -> None:
        if self._owners and not self._is_scheduled:
            self._is_scheduled = True
            self.soon(self._take_turn)

    def _take_turn(self) -> None:
        self._is_scheduled = False
        end = perf_counter() + _SECONDS_PER_TURN
        while self._owners and (now := perf_counter()) < end:
            owner, queues = next(iter(self._owners.items()))
            queue = next(iter(queues))
            self._owners.move_to_end(owner)
            queues.move_to_end(queue)
            self._run(owner, queue, now + _SLICE_SECONDS)
        self._schedule_turn()

    def _run(self, owner: Hashable, queue: Hashable, until: float) -> None:
        queues = self._owners[owner]
        pending = queues[queue]
        while pending:
            if _step(*pending[0]):
                pending.popleft()
            if perf_counter() >= until:
                break
        if not pending:
            del queues[queue]
        if not queues:
            del self._owners[owner]


def _step(steps: Steps[T], future: asyncio.Future[T]) -> bool:
    """Returns whether the work is over."""
    if future.cancelled():
        return True
    try:
        next(steps)
    except StopIteration as stop:
        if not future.cancelled():
            future.set_result(stop.value)
    except Exception as error:
        if not future.cancelled():
            future.set_exception(error)
    return future.done()
