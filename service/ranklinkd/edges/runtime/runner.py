"""Runs the core on the event loop."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

import structlog

from ranklink.errors import Error
from ranklinkd.core.node import Node
from ranklinkd.core.records.effects import Effect, Log, Reply
from ranklinkd.core.records.events import Called, Cancelled, Command, Event, Tick
from ranklinkd.edges.runtime.rejections import Rejection
from ranklinkd.edges.runtime.scheduler import Scheduler

E = TypeVar("E", bound=Effect)
_log = structlog.get_logger()


class Stopping(Exception):
    """The daemon will not finish this call. Its caller may repeat it to the next daemon."""


class Runner:
    """Feeds events to the node one at a time, and passes each effect to its handlers."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.scheduler = Scheduler()
        self._loop = asyncio.get_running_loop()
        self._handlers: dict[type, list[Callable[[Any], None]]] = {
            Reply: [self._reply],
            Log: [_write_log],
        }
        self._events: deque[Event] = deque()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._call_ids = count()
        self.rejected: Counter[Rejection] = Counter()
        """Connections that the edges have turned away."""
        self.on_outcome: Callable[[Command, object, float], None] = lambda *_: None
        """Called with each successful command, its result and the seconds that it took."""
        self.on_error: Callable[[Error], None] = lambda _: None
        """Called with each Error that is sent to a caller, from the core or from an edge."""
        self._timer: asyncio.Handle | None = None
        self._timer_due: float | None = None
        self.stopped: asyncio.Future[None] = self._loop.create_future()
        """Gets the exception of any bug. A restart harms jobs less than corrupt tables would."""

    def on(self, kind: type[E], handler: Callable[[E], None]) -> None:
        self._handlers.setdefault(kind, []).append(handler)

    def stop(self) -> None:
        """Cuts the core off, so that it does not take the sockets that close for dead ranks."""
        if not self.stopped.done():
            self.stopped.set_result(None)
        if self._timer:
            self._timer.cancel()
        for future in self._calls.values():
            if not future.done():
                future.set_exception(Stopping())

    def crash(self, error: BaseException) -> None:
        if not self.stopped.done():
            self.stopped.set_exception(error)

    def submit(self, event: Event) -> None:
        if self.stopped.done():
            return
        self._events.append(event)
        # An effect's handler may submit an event, which must wait for the remaining effects.
        if len(self._events) > 1:
            return
        try:
            while self._events:
                for effect in self.node.handle(self._events[0], time.monotonic()):
                    for handler in self._handlers[type(effect)]:
                        handler(effect)
                self._events.popleft()
        except Exception as error:
            self.crash(error)
        self._set_timer()

    def start_call(self, command: Command) -> asyncio.Future[Any]:
        """The future gets the command's result or Error. Cancelling it cancels the command."""
        if self.stopped.done():
            raise Stopping
        call = next(self._call_ids)
        future = self._calls[call] = self._loop.create_future()
        started = time.monotonic()
        future.add_done_callback(lambda _: self._end_call(call, command, started))
        self.submit(Called(call, command))
        return future

    def _end_call(self, call: int, command: Command, started: float) -> None:
        future = self._calls.pop(call)
        if future.cancelled():
            self.submit(Cancelled(call))
        elif not future.exception():
            self.on_outcome(command, future.result(), time.monotonic() - started)

    def _reply(self, reply: Reply) -> None:
        future = self._calls.get(reply.call)
        if future is None or future.done():
            return
        if isinstance(reply.outcome, Error):
            # One error may answer many calls, and each raise would lengthen its traceback.
            future.set_exception(reply.outcome.reworded(str(reply.outcome)))
        else:
            future.set_result(reply.outcome)

    def _set_timer(self) -> None:
        due = self.node.deadline
        if due is None or (self._timer_due is not None and self._timer_due <= due):
            return
        if self._timer:
            self._timer.cancel()
        self._timer_due = due
        left = due - time.monotonic()
        if self.node.is_busy:
            self._timer = self.scheduler.soon(self._tick)
        elif left < 0:
            self._timer = self._loop.call_soon(self._tick)
        else:
            # The loop rounds to whole milliseconds, and an early tick would find nothing due.
            self._timer = self._loop.call_later(left + 0.001, self._tick)

    def _tick(self) -> None:
        self._timer = self._timer_due = None
        self.submit(Tick())


def _write_log(entry: Log) -> None:
    getattr(_log, entry.level)(entry.event, **entry.fields)
