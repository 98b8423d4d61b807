"""The connections to --metrics or --health, which anyone may open."""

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
    has_sent: bool = False


class ProbeConnections:
    """At the limit, the busiest host's oldest connection is closed, a silent one first.

    A real probe finishes at once, so idle connections cannot lock it out.
    """

    def __init__(
        self,
        limit: int,
        tasks: Tasks,
        serve: Callable[[ProbeConnection], Coroutine[Any, Any, None]],
        on_evicted: Callable[[], None],
    ) -> None:
        self._limit = limit
        self._tasks = tasks
        self._serve = serve
        self._on_evicted = on_evicted
        self.serving: dict[ProbeConnection, asyncio.Task[None]] = {}

    def fill_from(self, listener: socket.socket, name: str = "") -> Acceptor:
        # One accept a turn: a gRPC probe takes dozens of turns, and must not be evicted first.
        return Acceptor(listener, self._add, name, per_turn=1)

    def _add(self, connection: socket.socket) -> None:
        probe = ProbeConnection(connection, "")
        with suppress(OSError):
            probe.origin = connection.getpeername()[0]
        if len(self.serving) >= self._limit:
            self._evict()
        task = self.serving[probe] = self._tasks.spawn(self._serve(probe))
        # A callback, since a task that is cancelled before it starts runs no clean-up.
        task.add_done_callback(lambda _: self._end(probe))

    def _evict(self) -> None:
        ((busiest, _),) = Counter([probe.origin for probe in self.serving]).most_common(1)
        of_busiest = [probe for probe in self.serving if probe.origin == busiest]
        # The newer half has had no time to send anything.
        older = of_busiest[: len(of_busiest) // 2]
        self.serving.pop(
            next((each for each in older if not each.has_sent), of_busiest[0])
        ).cancel()
        self._on_evicted()

    def _end(self, probe: ProbeConnection) -> None:
        self.serving.pop(probe, None)
        probe.connection.close()
