"""Decides what it means when a channel's connection closes or falls silent.

A closed connection is no proof of a death. The peer has died only if a daemon says so, or if this
rank sees its process end. Otherwise only the connection is reported lost.
"""

import socket
import time
from collections.abc import Callable, Iterable

from ranklink import _native
from ranklink._async.steps import Steps, pause
from ranklink._channels.drivers import rdma
from ranklink._channels.end import End
from ranklink._diagnosis import explain
from ranklink._session.member import Member
from ranklink._session.processes import Processes
from ranklink.errors import Cause, Error, PeerLost
from ranklink.v1.diagnosis_pb2 import Wait

# The daemon's word on why a peer has gone follows its closed socket closely.
_VERDICT_SECONDS = 0.2
_INQUIRY_SECONDS = 0.5
_ALIVE = ("running", "reconnecting", Cause.FROZEN)
_UNKNOWN = (Cause.DAEMON_DOWN, Cause.LINK_DOWN)

# These are shares of node_timeout. TCP doubles its pause after each try, so a silence that is
# looked into by 40% has had another try by 80%.
_KEEPALIVE_AFTER = 0.2
_KEEPALIVE_INTERVAL = 0.1
_ASK_AFTER = 0.3
_CUT_AFTER = 0.7
_LONGEST_PAUSE = 0.05
# Shorter silences are usual: TCP sends a lost packet again after 0.2 s.
_SHORTEST_SILENCE = 0.5
_PAUSE = 0.25
# Looking at a channel takes about a microsecond, so watching takes about 1% of a core at most.
_PAUSE_PER_CHANNEL = 0.0001
_MOST_PEERS = 128
# Linux's limits. With the most probes, the kernel does not give up before this module does.
_MOST_PROBES, _LONGEST_KEEPALIVE = 127, 32767


class Liveness:
    """It runs on the background thread, and reports through the two callbacks."""

    def __init__(
        self,
        member: Member,
        on_closed: Callable[[End, Error], None],
        on_gone: Callable[[int, Error], None],
    ) -> None:
        self._member = member
        self._on_closed = on_closed
        self._on_gone = on_gone
        self._processes = Processes(member.roster)
        self._is_watching = False
        self._silent: set[End] = set()
        self._unanswered: dict[End, int] = {}
        """For a silent connection, its unanswered packets when its peer's node was reachable."""

    def watch(self, end: End, descriptors: list[_native.Descriptor]) -> None:
        self._processes.look_for(end.info)
        if end.info.transport == "tcp" and descriptors:
            for descriptor in descriptors:
                _keep_alive(descriptor.fileno(), self._member.daemon.node_timeout)
            if not self._is_watching:
                self._is_watching = True
                self._member.background.start(self._watch_for_silence())

    def judge_hangup(self, end: End) -> Steps[None]:
        member, peer = self._member, end.info.peer
        if (failure := end.native.failure()) and failure[0] is _native.Code.CUT:
            self._cut(end, failure[1].decode(errors="replace"))
            return
        yield from member.changes.until(
            lambda: end.error or not member.is_attached, time.monotonic() + _VERDICT_SECONDS
        )
        if end.error or not (failure := end.native.failure()):
            return
        reason, state = failure[1].decode(errors="replace"), None
        if not self._processes.has_ended(peer):
            state = (yield from self._states([peer])).get(peer)
        if state and state not in (*_ALIVE, *_UNKNOWN):
            # The daemon has sent the news by the attach socket.
            yield from member.changes.until(lambda: end.error, time.monotonic() + _VERDICT_SECONDS)
        if end.error:
            return
        if self._processes.has_ended(peer):
            self._on_gone(peer, member.blame(PeerLost, Cause.DIED, peer, f"has died: {reason}"))
        elif state in _ALIVE:
            self._cut(end, f"it is alive, but {reason}")
        else:
            self._cut(end, f"{reason}, and no daemon can say whether it is alive")

    def _states(self, peers: Iterable[int]) -> Steps[dict[int, str]]:
        """As Diagnose gives them. If this daemon does not answer, each is `daemon_down`."""
        question = Wait(operation="hang-up", peers=sorted(peers)[:_MOST_PEERS], one_sided=True)
        diagnosis = yield from explain.diagnose(self._member, question, _INQUIRY_SECONDS)
        if diagnosis is None:
            return dict.fromkeys(question.peers, Cause.DAEMON_DOWN)
        return {state.rank: state.state for state in diagnosis.ranks}

    def _cut(self, end: End, reason: str) -> None:
        member = self._member
        rdma.report_cut(member, end, reason)
        deed = f"cannot be reached: {reason}"
        self._on_closed(end, member.blame(PeerLost, Cause.LINK_DOWN, end.info.peer, deed))

    def _watch_for_silence(self) -> Steps[None]:
        member = self._member
        while True:
            timeout = member.daemon.node_timeout
            wanted = max(_PAUSE, _PAUSE_PER_CHANNEL * len(member.ends.values()))
            yield from pause(min(wanted, _LONGEST_PAUSE * timeout))
            with member.lock:
                silent = {
                    end: (seconds, unanswered)
                    for number, seconds, unanswered in member.worker.silent_channels(
                        _SHORTEST_SILENCE
                    )
                    if (end := member.ends.opened_on(number))
                }
            # A probe that is on its way counts as unanswered too, but not twice in a row.
            lasting = {end: silent[end] for end in silent.keys() & self._silent}
            self._silent = set(silent)
            member.waits.show_silent(sorted({end.info.peer for end in lasting})[:_MOST_PEERS])
            yield from self._judge_silence(lasting, timeout)

    def _judge_silence(self, silent: dict[End, tuple[float, int]], timeout: float) -> Steps[None]:
        """A node that is out of reach as a whole is for the daemons to give up on, or to wait for.

        So a connection is cut only once a packet has been lost while its node was reachable.
        """
        known = self._unanswered = {e: n for e, n in self._unanswered.items() if e in silent}
        new = {}
        for end, (seconds, unanswered) in silent.items():
            if end not in known and seconds >= _ASK_AFTER * timeout:
                new[end] = unanswered
            elif end in known and unanswered > known[end] and seconds >= _CUT_AFTER * timeout:
                self._cut(end, f"its connection has carried no packet for {seconds:.1f} s")
                # Nothing will be delivered, so a close must not wait for that.
                end.native.release(impatient=True)
        if new:
            states = yield from self._states({end.info.peer for end in new})
            for end, unanswered in new.items():
                if states.get(end.info.peer, Cause.LINK_DOWN) != Cause.LINK_DOWN:
                    known[end] = unanswered


def _keep_alive(descriptor: int, timeout: float) -> None:
    """Has the kernel probe an idle connection, which would otherwise never be found dead."""
    idle, interval = (
        min(max(int(share * timeout), 1), _LONGEST_KEEPALIVE)
        for share in (_KEEPALIVE_AFTER, _KEEPALIVE_INTERVAL)
    )
    connection = socket.socket(
        socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor
    )
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _MOST_PROBES)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    finally:
        connection.detach()
