"""Reports a job that has stopped moving, without being asked.

Each node looks at its own ranks' pages. If one has waited for `stall_after` with nothing moving,
the node sends Stuck to the job's reporter. That node diagnoses the job once, and answers with a
Verdict. The verdict on a stall goes to every node, and names one waiting rank. That rank's node
sends Resumed when the rank goes on, and the reporter passes it on.
"""

from dataclasses import dataclass, field
from functools import partial

from ranklinkd.core.context import Context, Timer
from ranklinkd.core.diagnosis import stall_rules
from ranklinkd.core.diagnosis.diagnoser import Diagnoser
from ranklinkd.core.diagnosis.log_fields import log_fields
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.activity import Progress
from ranklinkd.core.records.effects import Announce, CheckProgress
from ranklinkd.core.records.events import ProgressChecked
from ranklinkd.core.records.messages import Resumed, Stuck, Verdict
from ranklinkd.core.records.reports import Diagnosis, UserEvent
from ranklinkd.core.state.tables import Generation, Lease, Stall, State
from ranklinkd.core.work import ITEMS_PER_STEP, Steps

# The shortest pause between two looks at a job, as a share of stall_after.
_MIN_PAUSE = 0.2
# How long a reporter has to answer. It may be down, or of a release that ignores Stuck.
_VERDICT_SECONDS = 2.0


@dataclass(slots=True)
class _Watch:
    timer: Timer | None = None
    asked_at: float | None = None
    """When this node first sent the Stuck that has no verdict yet."""
    askers: set[str] = field(default_factory=set)
    """The nodes that await this node's diagnosis. Empty unless one is under way."""
    cleared_until: float = 0.0
    """The last verdict found no stall, and holds until then."""


class Stalls:
    def __init__(self, context: Context, links: Links, jobs: Jobs, diagnoser: Diagnoser) -> None:
        self._context = context
        self._links = links
        self._jobs = jobs
        self._diagnoser = diagnoser
        self._stall_after = context.config.stall_after
        self._watches: dict[str, _Watch] = {}
        jobs.lease_handlers.append(self._watch)
        jobs.gone_handlers.append(self._on_gone)

    def _watch(self, generation: Generation) -> _Watch:
        if generation.id not in self._watches:
            self._watches[generation.id] = _Watch()
            self._look_again(generation.id, self._stall_after)
        return self._watches[generation.id]

    def _look_again(self, generation_id: str, seconds: float) -> None:
        watch, pause = self._watches[generation_id], max(seconds, _MIN_PAUSE * self._stall_after)
        self._context.stop(watch.timer)
        watch.timer = self._context.after(pause, partial(self._look, generation_id))

    def _look(self, generation_id: str) -> None:
        generation = self._jobs.running.get(generation_id)
        if generation is None:
            del self._watches[generation_id]
            return
        stall = generation.stall
        sessions = {
            rank: lease.caller.session
            for rank, lease in generation.leases.items()
            if lease.caller and (stall is None or rank == stall.verdict.watched)
        }
        self._context.emit(CheckProgress(generation_id, sessions))

    def on_progress(self, event: ProgressChecked) -> None:
        self._look_again(event.generation, 0.0)
        generation = self._jobs.running.get(event.generation)
        if generation is None:
            return
        if stall := generation.stall:
            self._check_watched(generation, stall, event.ranks.get(stall.verdict.watched))
            return
        watch, now = self._watches[generation.id], self._context.now
        waits = [progress.idle for progress in event.ranks.values() if progress.is_waiting]
        longest = max([0.0, *waits, *map(self._create_wait, generation.leases.values())])
        pause = max(self._stall_after - longest, watch.cleared_until - now)
        if pause > 0:
            watch.asked_at = None
            self._look_again(generation.id, pause)
        else:
            self._ask(generation, watch)

    def _create_wait(self, lease: Lease) -> float:
        """A page does not list the channels that its rank is creating."""
        unready = lease.by_key.values() if len(lease.by_key) > len(lease.ready) else ()
        for end in unready:
            if end.state is not State.READY and not end.key.automatic:
                return self._context.now - max(end.requested_at, lease.last_ready_at)
        return 0.0

    def _ask(self, generation: Generation, watch: _Watch) -> None:
        here, now = self._context.node, self._context.now
        stuck = Stuck(generation.id, self._stall_after)
        if watch.asked_at is None:
            watch.asked_at = now
            self._links.send(generation.reporter, stuck)
            return
        # Ever more nodes take their turn, so that few stand in for the reporter at once.
        turn = max(list(generation.targets).index(here).bit_length(), 1)
        if now >= watch.asked_at + turn * _VERDICT_SECONDS:
            self._links.send(here, stuck)

    def on_stuck(self, node: str, message: Stuck) -> None:
        generation = self._jobs.running.get(message.generation)
        if generation is None:
            return
        watch, now = self._watch(generation), self._context.now
        if generation.stall:
            self._links.send(node, generation.stall.verdict)
        elif now < watch.cleared_until:
            self._links.send(node, Verdict(generation.id, seconds=watch.cleared_until - now))
        else:
            is_first = not watch.askers
            watch.askers.add(node)
            if is_first:
                conclude = partial(self._conclude, generation, watch, message.seconds)
                self._diagnoser.examine(generation, conclude, stalled_for=message.seconds)

    def _conclude(
        self, generation: Generation, watch: _Watch, stall_after: float, diagnosis: Diagnosis
    ) -> Steps[None]:
        verdict = yield from stall_rules.judge(diagnosis, stall_after, self._context.new_id())
        askers, watch.askers = watch.askers, set()
        if generation.stall:
            return
        if verdict.culprits and verdict.watched in generation.gone:
            verdict = Verdict(generation.id)
        self.on_verdict(self._context.node, verdict)
        if verdict.culprits:
            fields = log_fields(generation, verdict.culprits, diagnosis)
            self._context.log("warning", "job stalled", **fields)
        self._tell(list(generation.targets) if verdict.culprits else sorted(askers), verdict)

    def _tell(self, nodes: list[str], message: Verdict | Resumed) -> None:
        for node in nodes:
            if node != self._context.node:
                self._links.send(node, message)
        self._context.work.spend(len(nodes) * ITEMS_PER_STEP)

    def on_verdict(self, node: str, verdict: Verdict) -> None:
        generation = self._jobs.known(verdict.generation)
        if generation is None:
            return
        if verdict.culprits and verdict.id == generation.last_resumed:
            self._links.send(node, Resumed(generation.id, verdict.id))
            return
        if stall := generation.stall:
            # Two nodes have stood in for the reporter at once. All keep the same verdict.
            if verdict.culprits and verdict.id < stall.verdict.id:
                generation.stall = Stall(verdict, node, stall.since)
                generation.last_stall = verdict.id
            return
        watch = self._watch(generation)
        watch.asked_at = None
        if not verdict.culprits:
            pause = max(verdict.seconds, _MIN_PAUSE * self._stall_after)
            watch.cleared_until = self._context.now + pause
            self._look_again(generation.id, pause)
            return
        generation.stall = Stall(verdict, node, self._context.now)
        self._look_again(generation.id, 0.0)
        # A reporter repeats its verdict when a link comes back.
        if generation.last_stall != verdict.id:
            generation.last_stall = verdict.id
            self._announce(generation, "stalled", _describe(verdict), verdict)
        if verdict.watched in generation.gone:
            self._on_gone(generation, verdict.watched)

    def _check_watched(self, generation: Generation, stall: Stall, seen: Progress | None) -> None:
        lease, now = generation.leases.get(stall.verdict.watched), self._context.now
        node = generation.node_of(stall.verdict.watched)
        if stall.reporter == self._context.node != node:
            # That node may have restarted, or its Resumed have been lost.
            self._links.send(node, stall.verdict)
        if lease is None or seen is None or seen.has_failed:
            return
        # It had been idle for the verdict's seconds already, so half of that is a safe margin.
        moved_at = max(now - seen.idle, lease.last_ready_at)
        if moved_at > stall.since - stall.verdict.seconds / 2:
            self._resume(generation, stall)

    def _on_gone(self, generation: Generation, rank: int) -> None:
        stall = generation.stall
        if stall is None or rank != stall.verdict.watched:
            return
        if generation.has_failed(rank):
            generation.stall = None
        else:
            self._resume(generation, stall)

    def on_resumed(self, node: str, message: Resumed) -> None:
        generation = self._jobs.known(message.generation)
        if generation and generation.stall and generation.stall.verdict.id == message.id:
            self._resume(generation, generation.stall, node)

    def _resume(self, generation: Generation, stall: Stall, source: str = "") -> None:
        generation.stall, generation.last_resumed = None, stall.verdict.id
        resumed, here = Resumed(generation.id, stall.verdict.id), self._context.node
        seconds = round(self._context.now - stall.since + stall.verdict.seconds, 1)
        self._announce(generation, "resumed", f"goes on after {seconds} s", None)
        if stall.reporter == here:
            job = generation.roster.job
            self._context.log(
                "info", "job resumed", job=job, generation=generation.id, seconds=seconds
            )
            self._tell(list(generation.targets), resumed)
        elif source != stall.reporter:
            self._links.send(stall.reporter, resumed)

    def _announce(
        self, generation: Generation, kind: str, message: str, verdict: Verdict | None
    ) -> None:
        culprits = verdict.culprits if verdict else ()
        cause = culprits[0].cause if culprits else ""
        job = generation.roster.job
        event = UserEvent(kind, message, job, generation.id, cause=cause, culprits=culprits)
        self._context.emit(Announce(event, generation.uids))

    def on_link_up(self, node: str) -> None:
        self.on_link_down(node)
        for generation in self._jobs.running.values():
            stall = generation.stall
            if stall and stall.reporter == self._context.node and node in generation.targets:
                self._links.send(node, stall.verdict)

    def on_link_down(self, node: str) -> None:
        """A reporter that restarts forgets its verdicts, so this node must ask again."""
        for generation in self._jobs.running.values():
            if generation.stall and generation.stall.reporter == node:
                generation.stall = None


def _describe(verdict: Verdict) -> str:
    first, *others = verdict.culprits
    more = f"; and {len(others)} more" if others else ""
    return f"no progress for {verdict.seconds:g} s: {first.detail}{more}"
