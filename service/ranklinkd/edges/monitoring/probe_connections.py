"""The connections to a probe's port, which anyone may open."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ranklinkd.edges.network.sockets import Acceptor
from ranklinkd.edges.runtime.tasks import Tasks


@dataclass(eq=False, slots=True)
class ProbeConnection:
    connection: socket.socket
    origin: str
    has_spoken: bool = False


class ProbeConnections:
    """When they are full, the busiest host's oldest connection goes, a silent one first.

    A real probe is over at once, so strays cannot lock it out.
    """

    def __init__(
        self,
        most: int,
        tasks: Tasks,
        serve: Callable[[ProbeConnection], Coroutine[Any, Any, None]],
        on_evicted: Callable[[], None],
    ) -> None:
        self._most = most
        self._tasks = tasks
        self._serve = serve
        self._on_evicted = on_evicted
        self.serving: dict[ProbeConnection, asyncio.Task[None]] = {}

    def fill_from(self, listener: socket.socket, name: str = "") -> Acceptor:
        # A gRPC probe takes dozens of turns of the loop, in which strays must not push it out.
        return Acceptor(listener, self._add, name, per_turn=1)

    def _add(self, connection: socket.socket) -> None:
        slot = ProbeConnection(connection, "")
        with suppress(OSError):
            slot.origin = connection.getpeername()[0]
        if len(self.serving) >= self._most:
            self._evict()
        task = self.serving[slot] = self._tasks.spawn(self._serve(slot))
        # Not in the task, which may be cancelled before its first step.
        task.add_done_callback(lambda _: self._end(slot))

    def _evict(self) -> None:
        ((busiest, _),) = Counter([slot.origin for slot in self.serving]).most_common(1)
        theirs = [slot for slot in self.serving if slot.origin == busiest]
        # The newest have had no time to speak.
        older = theirs[: len(theirs) // 2]
        self.serving.pop(next((each for each in older if not each.has_spoken), theirs[0])).cancel()
        self._on_evicted()

    def _end(self, slot: ProbeConnection) -> None:
        self.serving.pop(slot, None)
        slot.connection.close()
