"""What the parts of the core share while they handle an event: time, calls and effects."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import Literal

from ranklink.errors import Error
from ranklinkd.core.limits import Limits
from ranklinkd.core.records.effects import Announce, Effect, Log, Reply
from ranklinkd.core.records.reports import UserEvent
from ranklinkd.core.records.values import Address, Roster
from ranklinkd.core.work import Steps, Work

Action = Callable[[], None]

STALL_AFTER = 10.0
_TIMERS_PER_TICK = 32
# The delay between slices of work. It is not 0, so that a simulated clock also lets events in.
SLICE_PAUSE = 0.0001


@dataclass(frozen=True, slots=True)
class Config:
    node: str
    served: tuple[Address, ...]
    """The daemon's own listeners, as bound."""
    port_range: tuple[int, int]
    node_timeout: float
    roster_size: Callable[[Roster], Steps[tuple[int, int]]]
    """Measures a roster's bytes, plain and compressed. The core knows neither format."""
    limits: Limits = field(default_factory=Limits)
    has_shm: bool = True
    """False if the daemon may not make the memory for such a channel."""
    stall_after: float = STALL_AFTER
    encrypt: bool = False
    can_encrypt: bool = True


@dataclass(order=True, slots=True)
class Timer:
    due: float
    order: int
    action: Action | None = field(compare=False)


@dataclass(slots=True)
class _Call:
    timer: Timer
    on_cancel: Action


class Context:
    def __init__(self, config: Config, random: Random) -> None:
        self.config = config
        self.node = config.node
        self.limits = config.limits
        self.random = random
        self.now = 0.0
        self.effects: list[Effect] = []
        self._timers: list[Timer] = []
        self._cancelled_timers = 0
        self._order = count()
        self._calls: dict[int, _Call] = {}
        self.open_calls: set[int] = set()
        """The calls that are neither answered nor cancelled."""
        self._unstarted: dict[int, tuple[str, Steps[None]]] = {}
        self.work = Work()

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)

    def log(self, level: Literal["debug", "info", "warning"], event: str, **fields: object) -> None:
        self.emit(Log(level, event, fields))

    def announce_node(self, kind: str, node: str, message: str) -> None:
        self.log("info" if kind == "link_up" else "warning", kind.replace("_", " "), node=node)
        self.emit(Announce(UserEvent(kind, message), frozenset()))

    def new_id(self, nbytes: int = 8) -> str:
        return self.random.randbytes(nbytes).hex()

    def after(self, delay: float, action: Action) -> Timer:
        timer = Timer(self.now + delay, next(self._order), action)
        heapq.heappush(self._timers, timer)
        return timer

    def stop(self, timer: Timer | None) -> None:
        if timer is None or timer.action is None:
            return
        timer.action = None
        self._cancelled_timers += 1
        # Most timers are long and never fire, so cancelled ones would pile up in the heap.
        if self._cancelled_timers > len(self._timers) // 2:
            self._timers = sorted(live for live in self._timers if live.action)
            self._cancelled_timers = 0

    @property
    def deadline(self) -> float | None:
        if self.work.is_ready:
            return self.now + SLICE_PAUSE
        return self._timers[0].due if self._timers else None

    def run_timers(self) -> None:
        for _ in range(_TIMERS_PER_TICK):
            if not self._timers or self._timers[0].due > self.now:
                return
            timer = heapq.heappop(self._timers)
            action, timer.action = timer.action, None
            if action:
                action()
            else:
                self._cancelled_timers -= 1

    def serve(self, call: int, generation: str, steps: Steps[None]) -> None:
        """Runs a command after its job's earlier work. An Error that it raises is its answer."""

        def run() -> Steps[None]:
            del self._unstarted[call]
            try:
                yield from steps
            except Error as error:
                self.reply(call, error.with_traceback(None))

        self._unstarted[call] = generation, run()
        self.work.add(*self._unstarted[call])

    def defer(self, call: int, timeout: float, on_timeout: Action, on_cancel: Action) -> None:
        """Sets, or replaces, what happens if an open call times out or is cancelled."""
        if call not in self.open_calls:
            on_cancel()
            return
        if earlier := self._calls.get(call):
            self.stop(earlier.timer)
        self._calls[call] = _Call(self.after(timeout, on_timeout), on_cancel)

    def reply(self, call: int, outcome: object = None) -> None:
        """Does nothing if the call is over."""
        if call in self.open_calls:
            self._close(call)
            self.emit(Reply(call, outcome))

    def cancel(self, call: int) -> None:
        if deferred := self._close(call):
            deferred.on_cancel()

    def _close(self, call: int) -> _Call | None:
        self.open_calls.discard(call)
        if unstarted := self._unstarted.pop(call, None):
            self.work.discard(*unstarted)
        if deferred := self._calls.pop(call, None):
            self.stop(deferred.timer)
        return deferred
