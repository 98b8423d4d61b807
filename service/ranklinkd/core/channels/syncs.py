"""Holds a call's answer back until other daemons have applied what it changed.

Without this, a rank could update its memory, tell its peer over the data path, and find that the
peer's daemon has not heard yet.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from ranklinkd.core.context import Context
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.messages import Sync, Synced
from ranklinkd.core.records.values import Target
from ranklinkd.core.state.tables import Generation
from ranklinkd.core.work import Steps


@dataclass(slots=True)
class _Wait:
    call: int
    outcome: object
    generation: str
    unsynced: dict[str, Target]


class Syncs:
    def __init__(self, context: Context, links: Links) -> None:
        self._context = context
        self._links = links
        self._waits: dict[int, _Wait] = {}
        self._last = 0

    def reply(
        self,
        call: int,
        outcome: object,
        generation: Generation,
        nodes: Iterable[str],
        deadline: float,
    ) -> None:
        # This node has applied its own messages by the end of each step.
        others = {n: generation.targets[n] for n in sorted(nodes) if n != self._context.node}
        if not others:
            self._context.reply(call, outcome)
            return
        number = self._last = self._last + 1
        self._waits[number] = _Wait(call, outcome, generation.id, others)
        self._send_later(number, others)
        timeout = deadline - self._context.now
        self._context.defer(
            call, timeout, partial(self._time_out, number), partial(self._forget, number)
        )

    def _send_later(self, number: int, nodes: Iterable[str]) -> None:
        """Queues the Sync behind the job's work, which may be resending what a broken link lost."""
        generation = self._waits[number].generation
        connections = {node: self._links.connection(node) for node in nodes}

        def send() -> Steps[None]:
            for node, connection in connections.items():
                if self._links.connection(node) == connection:
                    self._links.send(node, Sync(number), generation)
                yield

        self._context.work.add(generation, send())

    def on_synced(self, node: str, message: Synced) -> None:
        wait = self._waits.get(message.number)
        if wait and wait.unsynced.pop(node, None) and not wait.unsynced:
            self._forget(message.number)
            self._context.reply(wait.call, wait.outcome)

    def on_node_lost(self, target: Target) -> None:
        for number, wait in list(self._waits.items()):
            if target.node and wait.unsynced.get(target.node) == target:
                self.on_synced(target.node, Synced(number))

    def resend(self, node: str) -> None:
        for number, wait in self._waits.items():
            if node in wait.unsynced:
                self._send_later(number, [node])

    def _forget(self, number: int) -> None:
        del self._waits[number]

    def _time_out(self, number: int) -> None:
        wait = self._waits.pop(number)
        failure = self._links.dial_error(next(iter(wait.unsynced.values())))
        self._context.reply(
            wait.call,
            failure.reworded(f"the change is made here, but the peer has not heard: {failure}"),
        )
