"""One link to each other node: dialled on demand, and dialled again while a job needs it."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from ranklink.errors import Cause, Error, Timeout
from ranklinkd.core.context import Context
from ranklinkd.core.network.liveness import DIAL_TIMEOUT, Heartbeat, LossDetector
from ranklinkd.core.records.effects import Dial, HangUp, SendMessage
from ranklinkd.core.records.events import DialFailed, LinkUp
from ranklinkd.core.records.messages import Message, Ping, queue_of
from ranklinkd.core.records.reports import LinkStatus
from ranklinkd.core.records.values import Target

_FIRST_RETRY_PAUSE = 0.02
_MAX_RETRY_PAUSE = 0.5


class LinkHandler(Protocol):
    def wants(self, target: Target) -> bool:
        """Whether a failed dial is worth repeating."""

    def on_link_up(self, node: str) -> None:
        """Messages may have been lost, in either direction, and the node may have restarted."""

    def on_link_down(self, node: str) -> None: ...

    def on_node_lost(self, target: Target) -> None:
        """Applies only to jobs that know the node by these addresses, which may be wrong."""

    def on_reached(self, target: Target, node: str) -> None: ...

    def on_dial_failed(self, target: Target, error: Error) -> None: ...


@dataclass(slots=True)
class _Link:
    node: str
    connection: int
    boot: str
    dialler: str
    local_host: str
    secret: bytes = field(repr=False)
    encrypted: bool
    relays: bool
    heartbeat: Heartbeat = field(init=False)


@dataclass(slots=True)
class _Attempt:
    """Dials to one target, repeated until one succeeds or no job needs it."""

    detector: LossDetector
    delay: float = _FIRST_RETRY_PAUSE
    error: Error | None = None


class Links:
    def __init__(self, context: Context, handler: LinkHandler) -> None:
        self._context = context
        self._handler = handler
        self._links: dict[str, _Link] = {}
        self._by_connection: dict[int, _Link] = {}
        self._attempts: dict[Target, _Attempt] = {}
        self._silent_since: dict[str, float] = {}
        self.to_self: deque[Message] = deque()

    @property
    def count(self) -> int:
        return len(self._links)

    def is_up(self, node: str) -> bool:
        return node == self._context.node or node in self._links

    def local_host(self, node: str) -> str | None:
        """The address of this machine that the route to a linked node uses."""
        link = self._links.get(node)
        return link.local_host if link else None

    def secret(self, node: str) -> bytes:
        """What only this node and a linked one know. Empty unless both can encrypt."""
        link = self._links.get(node)
        return link.secret if link else b""

    def lacks_relaying(self, node: str) -> bool:
        """Whether a linked node is of a release that takes only plain rosters, and relays none."""
        link = self._links.get(node)
        return bool(link and not link.relays)

    def connection(self, node: str) -> int | None:
        """Changes whenever messages to the node may have been lost."""
        link = self._links.get(node)
        return link.connection if link else None

    def send(self, node: str, message: Message, queue: str = "") -> None:
        """Drops the message if there is no link. The sender repeats it in `on_link_up`."""
        if node == self._context.node:
            self.to_self.append(message)
        elif link := self._links.get(node):
            self._context.emit(SendMessage(link.connection, message, queue or queue_of(message)))

    def dial(self, target: Target) -> None:
        if target not in self._attempts and not (target.node and self.is_up(target.node)):
            heard_at = self._silent_since.get(target.node or "", self._context.now)
            on_lost = partial(self._handler.on_node_lost, target)
            self._attempts[target] = _Attempt(LossDetector(self._context, heard_at, on_lost))
            self._emit_dial(target)

    def _emit_dial(self, target: Target) -> None:
        self._context.emit(Dial(target, self._context.config.node_timeout * DIAL_TIMEOUT))

    def dial_error(self, target: Target) -> Error:
        """Why a node is not answering."""
        attempt = self._attempts.get(target)
        if attempt and attempt.error:
            return attempt.error
        where = target.node or str(target.addresses[0])
        return Timeout(
            f"the daemon at {where} does not answer", cause=Cause.DAEMON_DOWN, node=target.node
        )

    def on_received(self, connection: int) -> str | None:
        """Notes a sign of life. Returns the node, or None if the connection was replaced."""
        link = self._by_connection.get(connection)
        if link is None:
            return None
        link.heartbeat.on_heard()
        return link.node

    def on_up(self, event: LinkUp) -> None:
        dialler = self._context.node if event.target else event.node
        ends = event.node, event.connection, event.boot, dialler, event.local_host
        link = _Link(*ends, event.secret, event.encrypted, event.relays)
        if event.target:
            self._end_attempt(event.target)
        if event.node != self._context.node and self._supersedes(link):
            self._add(link)
        else:
            self._context.emit(HangUp(event.connection))
        if event.target:
            self._handler.on_reached(event.target, event.node)

    def _supersedes(self, new: _Link) -> bool:
        """When two dials cross, both nodes keep the one from the node with the smaller name."""
        old = self._links.get(new.node)
        return old is None or old.boot != new.boot or new.dialler <= old.dialler

    def _add(self, link: _Link) -> None:
        if old := self._links.get(link.node):
            self._remove(old)
        self._links[link.node] = self._by_connection[link.connection] = link
        ping = partial(self.send, link.node, Ping())
        link.heartbeat = Heartbeat(self._context, ping, partial(self._on_silent, link))
        for target, attempt in self._attempts.items():
            if target.node == link.node:
                attempt.detector.on_answer()
        self._context.announce_node("link_up", link.node, f"linked to node {link.node}")
        self._handler.on_link_up(link.node)

    def _remove(self, link: _Link) -> None:
        del self._links[link.node], self._by_connection[link.connection]
        link.heartbeat.stop()
        self._context.emit(HangUp(link.connection))

    def _on_silent(self, link: _Link) -> None:
        # The dials that on_down starts count the node's silence from when it began.
        self._silent_since[link.node] = link.heartbeat.heard_at
        self.on_down(link.connection)
        del self._silent_since[link.node]

    def on_down(self, connection: int) -> None:
        if link := self._by_connection.get(connection):
            self._remove(link)
            self._context.announce_node("link_down", link.node, f"no link to node {link.node}")
            self._handler.on_link_down(link.node)

    def on_dial_failed(self, event: DialFailed) -> None:
        target, attempt = event.target, self._attempts[event.target]
        if attempt.error is None or attempt.error.cause != event.error.cause:
            self._context.log("warning", "cannot reach a node", reason=str(event.error))
        attempt.error = event.error
        self._handler.on_dial_failed(target, event.error)
        if not self._handler.wants(target):
            self._end_attempt(target)
            return
        if event.error.cause == Cause.LINK_DOWN:
            is_unlinked = bool(target.node and not self.is_up(target.node))
            attempt.detector.on_silence(may_be_lost=is_unlinked)
        else:
            attempt.detector.on_answer()
        self._context.after(attempt.delay, lambda: self._retry(target))
        attempt.delay = min(2 * attempt.delay, _MAX_RETRY_PAUSE)

    def _retry(self, target: Target) -> None:
        if self._handler.wants(target) and not (target.node and self.is_up(target.node)):
            self._emit_dial(target)
        else:
            self._end_attempt(target)

    def _end_attempt(self, target: Target) -> None:
        self._attempts.pop(target).detector.stop()

    def report(self) -> tuple[LinkStatus, ...]:
        down = {
            target.node or str(target.addresses[0]): str(attempt.error or "dialling")
            for target, attempt in self._attempts.items()
            if target.node not in self._links
        }
        return (
            *(
                LinkStatus(node, "up", "", self._links[node].encrypted)
                for node in sorted(self._links)
            ),
            *(LinkStatus(node, "down", why) for node, why in sorted(down.items())),
        )
