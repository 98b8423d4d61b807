"""Has the daemons replace a channel's connection that has failed, or that carries no packets.

The native transport keeps the stream whole. A channel's connections are numbered, so that when both
ranks ask, or one asks again, the two still end up on the same one.
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from ranklink._async.steps import Steps
from ranklink._channels.channel_table import ChannelTable
from ranklink._channels.end import End
from ranklink._channels.handshake import Handshakes
from ranklink._daemon.session import Session
from ranklink._diagnosis.page import Page, shown_peers
from ranklink._liveness.dead_peers import DeadPeers, states_of
from ranklink._native import Descriptor
from ranklink._state.job import Job
from ranklink._state.runtime import Runtime
from ranklink.errors import Cause
from ranklink.v1.attach_pb2 import FromRank, Reconnect, Reconnected

# A request may be lost with a daemon. By then the daemon has also said if the peer has gone.
_ASK_AGAIN_SECONDS = 0.2
# Before each try but the first, in case the network breaks every new connection.
_FIRST_PAUSE = 0.002
# Enough for the daemons to make a connection, though some rails do not answer.
_LAST_TRY_SECONDS = 1.0
_PEER_HAS_ASKED = "the peer has lost its connection"


@dataclass
class _Outage:
    """It lasts until the peer has taken a new connection up."""

    reason: str
    seconds_left: float
    """They run only while there is no connection, since a frozen peer is no fault of the path."""
    pause: float = 0.0
    lost_paths: int | None = None
    """A bit for each path that the new connection lacks, once there is one."""


@dataclass(eq=False, repr=False)
class Healer:
    """It runs on the background thread."""

    _job: Job
    _runtime: Runtime
    _session: Session
    _channels: ChannelTable
    _page: Page
    _handshakes: Handshakes
    _dead_peers: DeadPeers
    _outages: WeakKeyDictionary[End, _Outage] = field(default_factory=WeakKeyDictionary)
    _silent: set[End] = field(default_factory=set)
    _asking: set[End] = field(default_factory=set)
    _overdue: set[End] = field(default_factory=set)

    def on_lost(self, end: End, reason: str, seconds_ago: float = 0.0) -> None:
        outage = self._outage_of(end, reason, seconds_ago)
        if outage.reason == _PEER_HAS_ASKED:
            outage.reason = reason
        if end not in self._asking and self._lacks_connection(end):
            self._asking.add(end)
            self._runtime.background.start(self._heal(end, outage))

    def on_silences(self, silences: Mapping[End, float]) -> None:
        """Takes all the ends that are silent now. Each keeps its connection until another comes."""
        self._silent = set(silences)
        for end, seconds in silences.items():
            self.on_lost(end, f"its connection has carried no packet for {seconds:.1f} s", seconds)

    def on_reconnected(self, packet: Reconnected, descriptors: list[Descriptor]) -> None:
        end = self._channels.get(packet.channel_id)
        if not end or packet.number <= end.connection:
            return
        end.connection, paths = packet.number, packet.paths[:]
        if len(descriptors) < len(paths) or not self._may_heal(end):
            # The peer sees them close, and asks again.
            return
        self._silent.discard(end)
        outage = self._outage_of(end, _PEER_HAS_ASKED)
        outage.lost_paths = _bits_without(paths, len(end.info.paths))
        end.driver.keep_alive(descriptors, self._session.daemon.node_timeout)
        end.reconnect(paths, descriptors)
        self._handshakes.confirm_without_ready_byte(end)

    def on_resumed(self, end: End) -> None:
        if outage := self._outages.pop(end, None):
            note = end.on_slower_path(outage.reason, outage.lost_paths or 0)
            self._session.tell(FromRank(path_note=note))

    def _outage_of(self, end: End, reason: str, seconds_ago: float = 0.0) -> _Outage:
        seconds_left = max(self._session.daemon.node_timeout - seconds_ago, _LAST_TRY_SECONDS)
        return self._outages.setdefault(end, _Outage(reason, seconds_left))

    def _may_heal(self, end: End) -> bool:
        """An end that this rank has closed may: it can still have bytes to deliver."""
        gone = self._job.gone
        return end.is_listed and end.info.peer not in gone and self._job.rank not in gone

    def _lacks_connection(self, end: End) -> bool:
        if end.is_open:
            return end in self._silent or end.native.is_disconnected()
        return not end.is_confirmed and not end.error

    def _is_over(self, end: End, connection: int) -> bool:
        is_waiting = end.connection == connection and self._lacks_connection(end)
        return not (is_waiting and self._may_heal(end))

    def _heal(self, end: End, outage: _Outage) -> Steps[None]:
        started, is_over = time.monotonic(), partial(self._is_over, end, end.connection)
        try:
            yield from self._runtime.changes.until(is_over, started + outage.pause)
            yield from self._ask(end, outage.reason, started + outage.seconds_left)
        finally:
            self._asking.remove(end)
            self._show_overdue(self._overdue - {end})
        outage.seconds_left -= time.monotonic() - started
        outage.pause = min(2 * outage.pause or _FIRST_PAUSE, _ASK_AGAIN_SECONDS)
        if not self._may_heal(end):
            self._stop(end)
        elif self._lacks_connection(end):
            self.on_lost(end, outage.reason)
        elif outage.lost_paths is None:
            # The old connection has come back to life.
            self._outages.pop(end, None)

    def _ask(self, end: End, reason: str, deadline: float) -> Steps[None]:
        """Until there is a connection, the peer has gone, or the channel has been given up."""
        session, peer = self._session, end.info.peer
        is_over = partial(self._is_over, end, end.connection)
        request = FromRank(reconnect=Reconnect(channel_id=end.info.id, number=end.connection + 1))
        latest = deadline + session.daemon.node_timeout
        while not is_over():
            if time.monotonic() >= deadline:
                state = (yield from states_of(session, [peer])).get(peer)
                if state == Cause.LINK_DOWN and time.monotonic() < latest:
                    # The whole node is out of reach, so the daemons decide whether it is lost.
                    deadline = time.monotonic() + _LAST_TRY_SECONDS
                elif not is_over():
                    self._silent.discard(end)
                    self._dead_peers.give_up(end, f"{reason}, and no new one could be made")
                    return
            elif not session.is_attached and self._dead_peers.lose_if_ended(peer, reason):
                return
            else:
                session.daemon.tell(request)
                again = time.monotonic() + _ASK_AGAIN_SECONDS
                if not (yield from self._runtime.changes.until(is_over, again)):
                    self._dead_peers.lose_if_ended(peer, reason)
                    self._show_overdue(self._overdue | {end})

    def _stop(self, end: End) -> None:
        if end in self._silent and end.native.failure():
            # Nothing more will be delivered, so a close must not wait for that.
            end.native.release(impatient=True)
        elif end.is_open:
            end.native.stop_healing()

    def _show_overdue(self, ends: set[End]) -> None:
        if ends != self._overdue:
            self._overdue = ends
            self._page.show_disconnected(shown_peers(end.info.peer for end in ends))


def _bits_without(indexes: Collection[int], count: int) -> int:
    return sum(1 << index for index in range(count) if index not in indexes)
