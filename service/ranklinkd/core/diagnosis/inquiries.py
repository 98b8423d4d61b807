"""Diagnose: asks every node of a job what its ranks are doing, and concludes on time."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from ranklink.errors import Cause, Error, InvalidArgument
from ranklinkd.core.context import Context, Timer
from ranklinkd.core.diagnosis.blame import STALL_SECONDS, Verdict, WaitGraph
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.membership.joining import Joiner, Joining
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.activity import JOINING, Culprit, RankState, Wait
from ranklinkd.core.records.effects import Probe
from ranklinkd.core.records.events import Diagnose, Probed
from ranklinkd.core.records.messages import Inspect, Inspected
from ranklinkd.core.records.reports import Diagnosis
from ranklinkd.core.records.values import Target, Viewer
from ranklinkd.core.state.tables import Generation, Lease
from ranklinkd.core.work import Steps, chunks

_PATIENCE = 1.2
# A shorter time-out is a poll, and not worth a question to every node.
_SHORTEST_EXPLAINED = 0.1
# After this share of the patience, a node that is still silent is probed, to tell a daemon that
# does not answer from a host that does not.
_PROBE_AFTER = 0.25
_PROBE_PATIENCE = 0.6
# By then a wait that had only just begun has either stalled or moved.
_SECOND_LOOK_AFTER = 1.2 * STALL_SECONDS
# What listing a rank costs, against the steps of work.py.
_LISTED_PER_STEP = 4


@dataclass(slots=True)
class _Inquiry:
    call: int
    command: Diagnose
    subject: Generation | Joiner
    question: Inspect
    nodes: dict[str, Target]
    last_look_by: float
    """A second look that began later than this would not be answered in time."""
    unanswered: dict[str, Target] = field(default_factory=dict)
    states: dict[int, RankState] = field(default_factory=dict)
    hosts_up: set[str] = field(default_factory=set)
    timer: Timer | None = None
    is_concluding: bool = False
    failure: Error | None = None
    """For a call that has timed out: what it fails with if nothing better is found."""


class Diagnosing:
    def __init__(self, context: Context, links: Links, jobs: Jobs, joining: Joining) -> None:
        self._context = context
        self._links = links
        self._jobs = jobs
        self._joining = joining
        self._inquiries: dict[int, _Inquiry] = {}
        self._numbers = count()

    def explain(self, call: int, lease: Lease, wait: Wait, failure: Error) -> None:
        """Fails a call that has timed out, with the ranks at the end of its chain of waits."""
        if wait.seconds < _SHORTEST_EXPLAINED:
            self._context.reply(call, failure)
        else:
            self.diagnose(call, Diagnose(Viewer(), lease.id, "", wait, False, _PATIENCE), failure)

    def diagnose(self, call: int, command: Diagnose, failure: Error | None = None) -> None:
        subject, number = self._subject(command), next(self._numbers)
        if isinstance(subject, Generation):
            question = Inspect(number, subject.id, "", command.history)
            concerned = _concerned(subject, command.wait)
            nodes = {n: subject.targets[n] for n in concerned if self._is_worth_asking(subject, n)}
        else:
            question = Inspect(number, "", subject.ticket, history=False)
            nodes = {subject.root: subject.target} if subject.root else {}
        patience = min(command.timeout, _PATIENCE)
        last_look_by = self._context.now + patience - 2 * _SECOND_LOOK_AFTER
        inquiry = _Inquiry(call, command, subject, question, nodes, last_look_by, failure=failure)
        self._inquiries[number] = inquiry
        self._context.defer(
            call, patience, partial(self._conclude, number), partial(self._forget, number)
        )
        inquiry.timer = self._context.after(
            patience * _PROBE_AFTER, partial(self._probe, inquiry, patience * _PROBE_PATIENCE)
        )
        self._ask(inquiry)

    def _ask(self, inquiry: _Inquiry) -> None:
        inquiry.unanswered = dict(inquiry.nodes)
        for node, target in inquiry.nodes.items():
            self._links.send(node, inquiry.question)
            if target.node:
                self._links.dial(target)
        if not inquiry.nodes:
            self._conclude(inquiry.question.number)

    def _is_worth_asking(self, generation: Generation, node: str) -> bool:
        """A node whose ranks have all gone adds only their history, which is not waited for."""
        return generation.has_living(node) or (
            self._links.is_up(node) and bool(generation.ranks_by_node[node])
        )

    def _subject(self, command: Diagnose) -> Generation | Joiner:
        if command.lease:
            return self._jobs.lease(command.lease).generation
        if command.wait:
            raise InvalidArgument("diagnose: wait is set; expected a lease with it")
        viewer, jobs = command.viewer, self._jobs
        subjects: list[tuple[str, Generation | Joiner]] = [
            (generation.roster.job, generation)
            for generation in (*jobs.ended.values(), *jobs.running.values())
            if viewer.sees(generation.uids, generation.id)
        ]
        subjects += [(j.job.name, j) for j in self._joining.joiners.values() if viewer.sees(j.uids)]
        if subject := dict(subjects).get(command.job):
            return subject
        names = ", ".join(map(repr, list(dict(subjects))[-8:])) or "there is none"
        expected = f"a job on this node that this user may see ({names})"
        raise InvalidArgument.of("diagnose", "job", command.job, expected)

    def on_link_up(self, node: str) -> None:
        for inquiry in self._inquiries.values():
            if node in inquiry.unanswered:
                self._links.send(node, inquiry.question)

    def on_inspected(self, node: str, message: Inspected) -> None:
        inquiry = self._inquiries.get(message.number)
        if inquiry and inquiry.unanswered.pop(node, None):
            inquiry.hosts_up.add(node)
            inquiry.states.update((state.rank, state) for state in message.ranks)
            if not inquiry.unanswered:
                self._conclude(message.number)

    def _probe(self, inquiry: _Inquiry, patience: float) -> None:
        for target in inquiry.unanswered.values():
            if target.node:
                self._context.emit(Probe(inquiry.question.number, target, patience))

    def on_probed(self, event: Probed) -> None:
        if inquiry := self._inquiries.get(event.number):
            inquiry.hosts_up.add(event.node)

    def _forget(self, number: int) -> None:
        self._context.stop(self._inquiries.pop(number).timer)

    def _conclude(self, number: int) -> None:
        inquiry = self._inquiries[number]
        if not inquiry.is_concluding:
            inquiry.is_concluding = True
            # In a queue of its own, since it must not wait for the job's other work.
            self._context.work.add(f"diagnose {inquiry.question.generation}", self._weigh(inquiry))

    def _weigh(self, inquiry: _Inquiry) -> Steps[None]:
        subject, wait, number = inquiry.subject, inquiry.command.wait, inquiry.question.number
        states: dict[int, RankState] = {}
        if isinstance(subject, Joiner):
            states = dict(sorted(inquiry.states.items())) or self._without_a_root(subject)
        else:
            for ranks in chunks(range(subject.size)):
                states.update((rank, _state(inquiry, subject, rank)) for rank in ranks)
                yield
        if number not in self._inquiries:
            return
        graph = WaitGraph(states, wait.seconds if wait else 0.0)
        lease = self._jobs.leases.get(inquiry.command.lease)
        verdict = yield from _judge(graph, lease, wait)
        is_unsure = (
            self._context.now < inquiry.last_look_by
            and graph.has_young_waits
            and (yield from _may_change(verdict, states, lease, wait))
        )
        # The call may have been cancelled meanwhile, or its time have run out.
        if number not in self._inquiries:
            return
        if is_unsure and self._context.now < inquiry.last_look_by:
            inquiry.last_look_by, inquiry.is_concluding = self._context.now, False
            self._context.stop(inquiry.timer)
            inquiry.timer = self._context.after(_SECOND_LOOK_AFTER, partial(self._ask, inquiry))
            return
        if wait and lease:
            shown = [peer for peer in wait.peers if peer in states]
            if (error := verdict.error) and not _is_question(wait):
                news = lease.generation.announcement(
                    "timed_out", lease.rank, str(error), cause=error.cause
                )
                self._context.emit(news)
        else:
            shown = list(states)
            if isinstance(subject, Generation):
                culprits = yield from _with_farewells(verdict.culprits, subject)
                verdict = replace(verdict, culprits=culprits)
        listed: list[RankState] = []
        for ranks in chunks(shown, _LISTED_PER_STEP):
            listed += (replace(states[r], waiting_for=graph.first_awaited(r)) for r in ranks)
            yield
        if number in self._inquiries:
            self._forget(number)
            self._context.reply(inquiry.call, _answer(inquiry, verdict, tuple(listed)))

    def _without_a_root(self, joiner: Joiner) -> dict[int, RankState]:
        request, target = joiner.request, joiner.target
        root = joiner.root or str(target.addresses[0])
        cause = self._links.trouble(target).cause if target.addresses else Cause.DAEMON_DOWN
        pid = request.caller.pid if request.caller else 0
        mine = RankState(request.rank, self._context.node, pid, JOINING)
        return {0: RankState(0, root, 0, str(cause))} | {request.rank: mine}


def _answer(inquiry: _Inquiry, verdict: Verdict, ranks: tuple[RankState, ...]) -> Diagnosis | Error:
    if inquiry.failure:
        return verdict.error or inquiry.failure
    if isinstance(subject := inquiry.subject, Generation):
        job, generation, size = subject.roster.job, subject.id, subject.size
    else:
        job, generation, size = subject.job.name, "", subject.request.world_size
    silent = tuple(sorted(inquiry.unanswered))
    return Diagnosis(
        job, generation, size, verdict.culprits, verdict.cycle, silent, ranks, verdict.error
    )


def _is_question(wait: Wait) -> bool:
    """Whether a rank only asks if its peers are alive, and no call has timed out."""
    return wait.one_sided and bool(wait.peers) and not wait.seconds


def _concerned(generation: Generation, wait: Wait | None) -> Iterable[str]:
    if wait and _is_question(wait):
        return sorted({generation.node_of(peer) for peer in wait.peers if peer < generation.size})
    return generation.targets


def _judge(graph: WaitGraph, lease: Lease | None, wait: Wait | None) -> Steps[Verdict]:
    return graph.judge_call(lease.rank, wait) if wait and lease else graph.judge_job()


def _may_change(
    verdict: Verdict, states: dict[int, RankState], lease: Lease | None, wait: Wait | None
) -> Steps[bool]:
    """Whether the verdict would differ if the waits that have only just begun were to last."""
    graph = WaitGraph(states, wait.seconds if wait else 0.0, stalled_for=0.0)
    later = yield from _judge(graph, lease, wait)
    return later.culprits != verdict.culprits


def _with_farewells(
    culprits: tuple[Culprit, ...], generation: Generation
) -> Steps[tuple[Culprit, ...]]:
    """Adds the ranks that others blamed as they left, which is all that remains of a failed job."""
    by_rank = {culprit.rank: culprit for culprit in culprits}
    for number, (leaver, error) in enumerate(generation.gone.copy().items(), 1):
        if number % _LISTED_PER_STEP == 0:
            yield
        if error.cause == Cause.LEFT:
            continue
        for rank in error.ranks or [leaver]:
            if rank < generation.size and rank not in by_rank:
                node, pid = generation.node_of(rank), generation.roster.members[rank].pid
                by_rank[rank] = Culprit(rank, node, pid, str(error.cause), str(error))
    return tuple(by_rank.values())


def _state(inquiry: _Inquiry, generation: Generation, rank: int) -> RankState:
    node, pid = generation.node_of(rank), generation.roster.members[rank].pid
    told = inquiry.states.get(rank)
    if rank in generation.gone:
        return RankState(
            rank,
            node,
            pid,
            generation.departure_cause(rank),
            told.activity if told else None,
            farewell=str(generation.gone[rank]),
        )
    # A daemon that answers without knowing the job has only just restarted.
    silence = Cause.DAEMON_DOWN if node in inquiry.hosts_up else Cause.LINK_DOWN
    return told or RankState(rank, node, pid, silence)
