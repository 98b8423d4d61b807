"""Notices that a peer has died, and fails the channels and groups that depend on it.

A peer has died only if the daemon says so (`on_rank_gone`), or if its connection closes and this
rank sees its process end (`lose_if_ended`). Any other loss heals, or is `link_down`.
"""

import time
from collections.abc import Container, Iterable
from dataclasses import dataclass

from ranklink._async.steps import Steps, poll
from ranklink._base import faults
from ranklink._channels.channel_table import ChannelTable
from ranklink._channels.end import End
from ranklink._channels.handshake import Handshakes
from ranklink._daemon.session import Session
from ranklink._diagnosis.page import shown_peers
from ranklink._diagnosis.timeouts import diagnose
from ranklink._liveness.local_processes import LocalProcesses
from ranklink._native import Code, interrupt_copies
from ranklink._state.group_table import GroupTable
from ranklink._state.job import Job
from ranklink._state.runtime import Runtime
from ranklink.errors import Cause, Error, PeerLost
from ranklink.v1.attach_pb2 import ChannelCut, FromRank, PeerDied
from ranklink.v1.diagnosis_pb2 import Wait

# When a peer's socket closes, the daemon's RankGone or ChannelClosed follows within this.
_PACKET_SECONDS = 0.2
_DIAGNOSE_SECONDS = 0.5
# `on_hangup` ends well within this.
_HANGUP_SECONDS = 2.0
# A running peer leaves a copy well within this. A frozen one does so as it wakes up.
_FENCE_SECONDS = 0.1
_ALIVE = ("running", "reconnecting", Cause.FROZEN)
_UNKNOWN = (Cause.DAEMON_DOWN, Cause.LINK_DOWN)


def states_of(session: Session, peers: Iterable[int]) -> Steps[dict[int, str]]:
    """Each peer's state, as Diagnose gives it. All are `daemon_down` if there is no answer."""
    question = Wait(operation="hang-up", peers=shown_peers(peers), one_sided=True)
    diagnosis = yield from diagnose(session, question, _DIAGNOSE_SECONDS)
    if diagnosis is None:
        return dict.fromkeys(question.peers, Cause.DAEMON_DOWN)
    return {state.rank: state.state for state in diagnosis.ranks}


@dataclass(eq=False, repr=False)
class DeadPeers:
    """Apart from `explain` and `fence`, it runs on the background thread."""

    _job: Job
    _runtime: Runtime
    _session: Session
    _channels: ChannelTable
    _groups: GroupTable
    _handshakes: Handshakes
    _processes: LocalProcesses

    def on_rank_gone(self, rank: int, error: Error) -> None:
        """The daemon says that a rank has died or left. It may be this rank."""
        for end in self._ends_with(rank):
            end.unlist()
        self._lose_rank(rank, error)

    def on_channel_closed(self, end: End, error: Error) -> None:
        """The daemon says that a channel has ended."""
        end.unlist()
        self.lose_channel(end, error)

    def on_hangup(self, end: End) -> Steps[None]:
        """A channel's connection has closed. Finds out whether the peer is alive."""
        peer, changes = end.info.peer, self._runtime.changes
        if (failure := end.native.failure()) and failure[0] is Code.CUT:
            self.cut(end, failure[1].decode(errors="replace"))
            return
        yield from changes.until(
            lambda: end.error or not self._session.is_attached, time.monotonic() + _PACKET_SECONDS
        )
        if end.error or not (failure := end.native.failure()):
            return
        reason, state = failure[1].decode(errors="replace"), None
        if not self._processes.has_ended(peer):
            state = (yield from states_of(self._session, [peer])).get(peer)
        if state and state not in (*_ALIVE, *_UNKNOWN):
            # The daemon knows that the peer has gone, so its RankGone is on the way.
            yield from changes.until(lambda: end.error, time.monotonic() + _PACKET_SECONDS)
        if end.error or self.lose_if_ended(peer, reason):
            return
        if state in _ALIVE:
            self.cut(end, f"it is alive, but {reason}")
        else:
            self.cut(end, f"{reason}, and no daemon can say whether it is alive")

    def lose_if_ended(self, peer: int, reason: str) -> bool:
        """For a peer whose connection has closed: whether this rank sees that it has died."""
        if not self._processes.has_ended(peer):
            return False
        died = self._job.blame(PeerLost, Cause.DIED, peer, f"has died: {reason}")
        with self._runtime.changing():
            self._lose_rank(peer, died)
        seen = PeerDied(rank=peer, ticket=self._job.replacement_ticket(peer))
        self._session.tell(FromRank(peer_died=seen))
        return True

    def give_up(self, end: End, reason: str) -> None:
        """Cuts a channel that will deliver nothing more, so that a close does not wait for it."""
        self.cut(end, reason)
        if end.is_open:
            end.native.release(impatient=True)

    def cut(self, end: End, reason: str) -> None:
        """Gives a channel up. The daemons tell the peer, which may be idle and never notice."""
        self._session.tell(FromRank(channel_cut=ChannelCut(channel_id=end.info.id, reason=reason)))
        problem = f"cannot be reached: {reason}"
        error = self._job.blame(PeerLost, Cause.LINK_DOWN, end.info.peer, problem)
        with self._runtime.changing():
            self.lose_channel(end, error)

    def explain(self, failure: tuple[Code, bytes], peer: int, end: End | None) -> Steps[Error]:
        """The error for a native failure. After a hang-up, it waits for `on_hangup` to decide."""
        end = end or self._channels.defaults.get(peer)
        if failure[0] is Code.HANGUP and end:
            deadline = time.monotonic() + _HANGUP_SECONDS
            yield from self._runtime.changes.until(lambda: end.error, deadline)
            if end.error:
                return end.error
        # A rank that wakes up may read its peers' errors before it reads that they excluded it.
        caught_up_by = time.monotonic() + _PACKET_SECONDS
        yield from self._runtime.changes.until(self._session.is_caught_up, caught_up_by)
        return self._job.error_of(failure, peer)

    def fence(self, excluded: Container[int]) -> Steps[None]:
        """Their channels have closed, but they may be in the middle of a put to shared memory."""
        with self._runtime.lock:
            ends = [end for end in self._channels.ends() if end.info.peer in excluded]
        copying = [end for end in ends if not end.native.fence()]
        for peer in {end.info.peer for end in copying}:
            if pid := self._processes.pid_of(peer):
                interrupt_copies(pid)
        deadline = time.monotonic() + _FENCE_SECONDS
        yield from poll(lambda: all(end.native.fence() for end in copying), deadline)

    def _ends_with(self, rank: int) -> list[End]:
        return [end for end in self._channels.ends() if rank in (end.info.peer, self._job.rank)]

    def _lose_rank(self, rank: int, error: Error) -> None:
        is_new = rank not in self._job.gone
        error = self._job.mark_gone(rank, error)
        if self._runtime.is_closed:
            return
        for end in self._ends_with(rank):
            self.lose_channel(end, error)
        worker, fault = self._runtime.worker, faults.pack(error)
        if rank == self._job.rank:
            worker.close_default_channels(fault)
        elif is_new:
            worker.default_channel(rank).close_after_reading(fault)
            for group in self._groups:
                group.on_gone(rank, error)

    def lose_channel(self, end: End, error: Error) -> None:
        self._handshakes.read_ready_byte(end, is_last_try=True)
        if not end.error:
            end.fail(error)
            if end.is_open:
                self._channels.close_after_reading(end, error)
            if end.is_default and error.cause == Cause.LINK_DOWN:
                # A receive from any source may be waiting for a message from this peer.
                for group in self._groups:
                    if end.info.peer in group.ranks:
                        group.native.fail_any_source(faults.pack(error))
        self._channels.remove_if_finished(end)
