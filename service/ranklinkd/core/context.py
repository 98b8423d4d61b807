"""What the parts of the core share while they handle an event: time, calls and effects."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from random import Random
from typing import Literal

from ranklinkd.core.effects import Announce, Effect, Log, Reply
from ranklinkd.core.limits import Limits
from ranklinkd.core.reports import Happening
from ranklinkd.core.values import Address, Roster

Action = Callable[[], None]


@dataclass(frozen=True, slots=True)
class Config:
    node: str
    served: tuple[Address, ...]
    """The daemon's own listeners, as bound."""
    port_range: tuple[int, int]
    node_timeout: float
    roster_size: Callable[[Roster], int]
    """Its bytes on the wire, whose format the core does not know."""
    limits: Limits = field(default_factory=Limits)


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

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)

    def log(self, level: Literal["debug", "info", "warning"], event: str, **fields: object) -> None:
        self.emit(Log(level, event, fields))

    def announce_node(self, kind: str, node: str, message: str) -> None:
        self.log("info" if kind == "link_up" else "warning", kind.replace("_", " "), node=node)
        self.emit(Announce(Happening(kind, message), frozenset()))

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
        # Most timers are long and never fire, so waiting for them to surface would hoard them.
        if self._cancelled_timers > len(self._timers) // 2:
            self._timers = sorted(live for live in self._timers if live.action)
            self._cancelled_timers = 0

    @property
    def deadline(self) -> float | None:
        return self._timers[0].due if self._timers else None

    def run_timers(self) -> None:
        while self._timers and self._timers[0].due <= self.now:
            timer = heapq.heappop(self._timers)
            action, timer.action = timer.action, None
            if action:
                action()
            else:
                self._cancelled_timers -= 1

    def defer(self, call: int, timeout: float, on_timeout: Action, on_cancel: Action) -> None:
        """Says what to do with a call that is not answered yet, replacing any earlier word."""
        if earlier := self._calls.get(call):
            self.stop(earlier.timer)
        self._calls[call] = _Call(self.after(timeout, on_timeout), on_cancel)

    def reply(self, call: int, outcome: object = None) -> None:
        if deferred := self._calls.pop(call, None):
            self.stop(deferred.timer)
        self.emit(Reply(call, outcome))

    def cancel(self, call: int) -> None:
        if deferred := self._calls.pop(call, None):
            self.stop(deferred.timer)
            deferred.on_cancel()
