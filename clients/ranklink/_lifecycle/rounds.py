"""A rank's part in its job's decisions: it votes through the daemon, and carries the result out."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ranklink._async.steps import Steps
from ranklink._channels.default_channels import DefaultChannels
from ranklink._channels.destroy import Destroyer
from ranklink._channels.end import End
from ranklink._daemon.session import Session
from ranklink._diagnosis.page import Page
from ranklink._liveness.dead_peers import DeadPeers
from ranklink._state.job import Job
from ranklink._state.runtime import Runtime
from ranklink.errors import Cause, Error, PeerLost, StaleHandle
from ranklink.v1.diagnosis_pb2 import Wait
from ranklink.v1.job_pb2 import VoteRequest, VoteResponse
from ranklink.v1.types_pb2 import Decision

# After default channels are dropped, one round shows that every rank has dropped them. In a second,
# ranks report any channel that was being made just then, and that only one end has kept.
_RESUMES = 2
# The background thread takes far less, unless it has stopped.
_ADOPT_SECONDS = 60.0


@dataclass(eq=False, repr=False)
class Rounds:
    _job: Job
    _runtime: Runtime
    _session: Session
    _page: Page
    _default_channels: DefaultChannels
    _destroyer: Destroyer
    _dead_peers: DeadPeers
    _dropped: list[End] = field(default_factory=list)
    """Default channels that the daemon may still have."""
    _unfenced: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._resumes_left = _RESUMES if self._job.decision.replaced else 0
        self.membership = self._job.decision
        """The last decision on who is in the job."""

    def agree(self, flag: bool, deadline: float) -> Steps[bool]:
        while True:
            decision = yield from self._vote(VoteRequest(proposal="agree", flag=flag), deadline)
            if decision.proposal == "agree":
                return decision.flag

    def regroup(
        self, proposal: str, exclude: Sequence[int], absent: Sequence[int], deadline: float
    ) -> Steps[None]:
        """Ends with a `membership` that is newer than the job's group.

        An earlier call may have timed out just as it was decided. The others hold that group now.
        """
        job = self._job
        while self.membership.round == job.group_round or set(exclude) - set(job.decision.absent):
            request = VoteRequest(proposal=proposal, exclude=exclude, absent=absent)
            yield from self._vote(request, deadline)
        yield from self.resume(deadline)
        # The call that got the decision may have been interrupted.
        yield from self._fence()

    def resume(self, deadline: float) -> Steps[None]:
        """Waits until default channels may be made again."""
        while self._resumes_left:
            yield from self._vote(VoteRequest(proposal="resume"), deadline)

    def _vote(self, request: VoteRequest, deadline: float) -> Steps[Decision]:
        job, runtime = self._job, self._runtime
        if dropped := self._dropped:
            yield from self._destroyer.destroy_now(dropped, deadline)
            self._dropped = []
        request.lease = self._session.lease
        request.round, request.decision = job.decision.round, job.decision.id
        if request.proposal != "agree":
            request.broken.extend(self._default_channels.broken())
        # Ranks that all wait for a replacement do not wait for each other.
        wait = Wait(operation=request.proposal, one_sided=request.proposal == "recover")
        with self._page.showing(wait, time.monotonic(), deadline):
            response = yield from self._session.call(request, VoteResponse, deadline)
        runtime.background.call(self._adopt, response)
        yield from runtime.changes.until(
            lambda: job.decision.round >= response.decision.round or runtime.is_closed,
            time.monotonic() + _ADOPT_SECONDS,
        )
        with runtime.lock:
            runtime.check(request.proposal)
        yield from self._fence()
        return response.decision

    def _fence(self) -> Steps[None]:
        if excluded := self._unfenced.copy():
            yield from self._dead_peers.fence(excluded)
            self._unfenced -= excluded

    def _adopt(self, response: VoteResponse) -> None:
        """It runs on the background thread, between the daemon's packets."""
        job, decision = self._job, response.decision
        with self._runtime.changing():
            if decision.round <= job.decision.round or self._runtime.is_closed:
                return
            # The daemon's own word of these departures may still be on its way.
            newly_absent = set(decision.absent).difference(job.decision.absent)
            for rank in sorted(newly_absent.union(decision.excluded, decision.replaced)):
                error = job.blame(PeerLost, Cause.EXCLUDED, rank, "has been excluded from the job")
                self._dead_peers.on_rank_gone(rank, error)
            job.adopt(decision, response.roster if decision.replaced else job.roster)
            self._unfenced.update(decision.excluded)
            self._unfenced.difference_update(decision.replaced)
            self._reconnect(decision)
            for each in response.departures:
                self._dead_peers.on_rank_gone(each.rank, Error.from_fault(each.fault))
            if decision.proposal in ("shrink", "recover"):
                self.membership = decision
            if decision.replaced or decision.reconnecting:
                self._resumes_left = _RESUMES
            elif decision.proposal == "resume":
                self._resumes_left -= 1

    def _reconnect(self, decision: Decision) -> None:
        job = self._job
        if job.rank in job.gone:
            return
        peers = {*decision.replaced, *decision.reconnecting}
        if job.rank in peers:
            self._runtime.worker.reopen_default_channels()
            peers = set(range(job.size))
        peers -= {job.rank, *job.gone}
        error = StaleHandle(f"rank {job.rank} has dropped the channel of an earlier group")
        for end in self._default_channels.ends_to(peers):
            self._dead_peers.lose_channel(end, error)
            self._dropped.append(end)
        self._default_channels.reset(peers, error)
