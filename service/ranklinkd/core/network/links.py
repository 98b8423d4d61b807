"""One link to each other node: dialled on demand, redialled while wanted, and watched."""

from collections import deque
from dataclasses import dataclass
from typing import Protocol

from ranklink.errors import Cause, Error, Timeout
from ranklinkd.core.context import Context, Timer
from ranklinkd.core.records.effects import Dial, HangUp, Send
from ranklinkd.core.records.events import DialFailed, LinkUp
from ranklinkd.core.records.messages import Message, Ping, queue_of
from ranklinkd.core.records.reports import LinkStatus
from ranklinkd.core.records.values import Target

# These are shares of node_timeout. A silent link is only redialled, which costs a busy peer
# nothing. Its node is lost when dials, which even a stopped daemon's kernel answers, go unanswered.
_PING_INTERVAL = 0.1
_SILENT_PINGS = 3
_DIAL_PATIENCE = 0.15
_LOST_AFTER = 0.85
_UNANSWERED_DIALS = 2

_FIRST_RETRY = 0.02
_LONGEST_RETRY = 0.5


class LinkUser(Protocol):
    def wants(self, target: Target) -> bool:
        """Whether a failed dial is worth repeating."""

    def on_link_up(self, node: str) -> None:
        """Messages may have been lost, in either direction, and the node may have restarted."""

    def on_link_down(self, node: str) -> None: ...

    def on_node_lost(self, target: Target) -> None:
        """Only for jobs that know the node by these addresses: another's may be wrong."""

    def on_reached(self, target: Target, node: str) -> None: ...

    def on_dial_failed(self, target: Target, error: Error) -> None: ...


@dataclass(slots=True)
class _Link:
    node: str
    connection: int
    boot: str
    dialler: str
    local_host: str
    heard_at: float
    silent_pings: int = 0
    timer: Timer | None = None


@dataclass(slots=True)
class _Attempt:
    heard_at: float
    unanswered: int = 0
    verdict: Timer | None = None
    delay: float = _FIRST_RETRY
    error: Error | None = None


class Links:
    def __init__(self, context: Context, user: LinkUser) -> None:
        self._context = context
        self._user = user
        self._links: dict[str, _Link] = {}
        self._by_connection: dict[int, _Link] = {}
        self._attempts: dict[Target, _Attempt] = {}
        self._timeout = context.config.node_timeout
        self._falling_silent: dict[str, float] = {}
        self.to_self: deque[Message] = deque()

    def is_up(self, node: str) -> bool:
        return node == self._context.node or node in self._links

    def local_host(self, node: str) -> str | None:
        """The address of this machine that the route to a linked node uses."""
        link = self._links.get(node)
        return link.local_host if link else None

    def connection(self, node: str) -> int | None:
        """Changes whenever messages to the node may have been lost."""
        link = self._links.get(node)
        return link.connection if link else None

    def send(self, node: str, message: Message, queue: str = "") -> None:
        """Drops the message if there is no link: `on_link_up` is the time to say it again."""
        if node == self._context.node:
            self.to_self.append(message)
        elif link := self._links.get(node):
            self._context.emit(Send(link.connection, message, queue or queue_of(message)))

    def dial(self, target: Target) -> None:
        if target not in self._attempts and not (target.node and self.is_up(target.node)):
            heard_at = self._falling_silent.get(target.node or "", self._context.now)
            self._attempts[target] = _Attempt(heard_at)
            self._emit_dial(target)

    def _emit_dial(self, target: Target) -> None:
        self._context.emit(Dial(target, self._timeout * _DIAL_PATIENCE))

    def trouble(self, target: Target) -> Error:
        """Why a node is not answering."""
        attempt = self._attempts.get(target)
        if attempt and attempt.error:
            return attempt.error
        where = target.node or str(target.addresses[0])
        return Timeout(
            f"the daemon at {where} does not answer", cause=Cause.DAEMON_DOWN, node=target.node
        )

    def sender(self, connection: int) -> str | None:
        """The node that has just been heard from, unless the connection was replaced."""
        link = self._by_connection.get(connection)
        if link is None:
            return None
        link.silent_pings, link.heard_at = 0, self._context.now
        return link.node

    def on_up(self, event: LinkUp) -> None:
        dialler = self._context.node if event.target else event.node
        link = _Link(
            event.node, event.connection, event.boot, dialler, event.local_host, self._context.now
        )
        if event.target:
            self._end_attempt(event.target)
        if event.node != self._context.node and self._supersedes(link):
            self._adopt(link)
        else:
            self._context.emit(HangUp(event.connection))
        if event.target:
            self._user.on_reached(event.target, event.node)

    def _supersedes(self, new: _Link) -> bool:
        """When two dials cross, both nodes keep the one from the node with the smaller name."""
        old = self._links.get(new.node)
        return old is None or old.boot != new.boot or new.dialler <= old.dialler

    def _adopt(self, link: _Link) -> None:
        if old := self._links.get(link.node):
            self._forget(old)
        self._links[link.node] = self._by_connection[link.connection] = link
        link.timer = self._context.after(self._timeout * _PING_INTERVAL, lambda: self._ping(link))
        for target, attempt in self._attempts.items():
            if target.node == link.node:
                self._on_answer(attempt)
        self._context.announce_node("link_up", link.node, f"linked to node {link.node}")
        self._user.on_link_up(link.node)

    def _forget(self, link: _Link) -> None:
        del self._links[link.node], self._by_connection[link.connection]
        self._context.stop(link.timer)
        self._context.emit(HangUp(link.connection))

    # Counting pings instead of seconds keeps a stall of this daemon from counting against a peer.
    def _ping(self, link: _Link) -> None:
        link.silent_pings += 1
        if link.silent_pings > _SILENT_PINGS:
            # The dials that this starts count the node's silence from when it began.
            self._falling_silent[link.node] = link.heard_at
            self.on_down(link.connection)
            del self._falling_silent[link.node]
            return
        self.send(link.node, Ping())
        link.timer = self._context.after(self._timeout * _PING_INTERVAL, lambda: self._ping(link))

    def on_down(self, connection: int) -> None:
        if link := self._by_connection.get(connection):
            self._forget(link)
            self._context.announce_node("link_down", link.node, f"no link to node {link.node}")
            self._user.on_link_down(link.node)

    def on_dial_failed(self, event: DialFailed) -> None:
        target, attempt = event.target, self._attempts[event.target]
        if attempt.error is None or attempt.error.cause != event.error.cause:
            self._context.log("warning", "cannot reach a node", reason=str(event.error))
        attempt.error = event.error
        self._user.on_dial_failed(target, event.error)
        if not self._user.wants(target):
            self._end_attempt(target)
            return
        if event.error.cause == Cause.LINK_DOWN:
            self._on_silence(target, attempt)
        else:
            self._on_answer(attempt)
        self._context.after(attempt.delay, lambda: self._retry(target))
        attempt.delay = min(2 * attempt.delay, _LONGEST_RETRY)

    def _retry(self, target: Target) -> None:
        if self._user.wants(target) and not (target.node and self.is_up(target.node)):
            self._emit_dial(target)
        else:
            self._end_attempt(target)

    def _end_attempt(self, target: Target) -> None:
        self._context.stop(self._attempts.pop(target).verdict)

    def _on_answer(self, attempt: _Attempt) -> None:
        self._context.stop(attempt.verdict)
        attempt.heard_at, attempt.unanswered = self._context.now, 0

    def _on_silence(self, target: Target, attempt: _Attempt) -> None:
        attempt.unanswered += 1
        if (
            (node := target.node)
            and attempt.unanswered >= _UNANSWERED_DIALS
            and not self.is_up(node)
        ):
            left = attempt.heard_at + self._timeout * _LOST_AFTER - self._context.now
            self._context.stop(attempt.verdict)
            attempt.verdict = self._context.after(left, lambda: self._user.on_node_lost(target))

    def report(self) -> tuple[LinkStatus, ...]:
        down = {
            target.node or str(target.addresses[0]): str(attempt.error or "dialling")
            for target, attempt in self._attempts.items()
            if target.node not in self._links
        }
        return (
            *(LinkStatus(node, "up", "") for node in sorted(self._links)),
            *(LinkStatus(node, "down", why) for node, why in sorted(down.items())),
        )
