"""Serves Diagnose: asks every node of a job what its ranks are doing, and answers in time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from ranklink.errors import Cause, Error, InvalidArgument
from ranklinkd.core.context import Context, Timer
from ranklinkd.core.diagnosis.subjects import find_subject
from ranklinkd.core.diagnosis.wait_graph import STALL_SECONDS, Finding, WaitGraph
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.membership.joining import Joiner, Joining
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.activity import JOINING, Culprit, RankState, Wait
from ranklinkd.core.records.effects import ProbeHost
from ranklinkd.core.records.events import Diagnose, HostAnswered
from ranklinkd.core.records.messages import Inspect, Inspected
from ranklinkd.core.records.reports import Diagnosis
from ranklinkd.core.records.values import Target, Viewer
from ranklinkd.core.state.tables import Generation, Lease
from ranklinkd.core.work import Steps, chunks

_TIMEOUT = 1.2
# A shorter time-out is a poll, and not worth a question to every node.
_MIN_EXPLAINED_SECONDS = 0.1
# Fractions of the time-out. A node that is still silent by then is probed, to tell a daemon that is
# down from a host that is unreachable.
_PROBE_AFTER = 0.25
_PROBE_TIMEOUT = 0.6
# By then, a wait that had only just begun has either stalled or moved.
_ASK_AGAIN_AFTER = 1.2 * STALL_SECONDS
# How many ranks are listed in one step.
_LISTED_PER_STEP = 4

Examiner = Callable[[Diagnosis], Steps[None]]


@dataclass(slots=True)
class _Query:
    call: int | Examiner
    """Who gets the answer."""
    command: Diagnose
    subject: Generation | Joiner
    question: Inspect
    nodes: dict[str, Target]
    ask_again_by: float
    """The nodes cannot be asked again after this, since they would not answer in time."""
    unanswered: dict[str, Target] = field(default_factory=dict)
    states: dict[int, RankState] = field(default_factory=dict)
    hosts_up: set[str] = field(default_factory=set)
    timer: Timer | None = None
    is_concluding: bool = False
    failure: Error | None = None
    """For a call that has timed out: its error, if the diagnosis finds no culprit."""
    stalled_for: float | None = None
    """Set to look only for waits that are this old, and not at what departed ranks have said."""
    deadline: Timer | None = None
    """For an examiner. A call's deadline is the context's."""


class Diagnoser:
    def __init__(self, context: Context, links: Links, jobs: Jobs, joining: Joining) -> None:
        self._context = context
        self._links = links
        self._jobs = jobs
        self._joining = joining
        self._queries: dict[int, _Query] = {}
        self._numbers = count()

    def explain(self, call: int, lease: Lease, wait: Wait, failure: Error) -> None:
        """Fails a call that has timed out, with the ranks at the end of its chain of waits."""
        if wait.seconds < _MIN_EXPLAINED_SECONDS:
            self._context.reply(call, failure)
        else:
            self.diagnose(call, Diagnose(Viewer(), lease.id, "", wait, False, _TIMEOUT), failure)

    def diagnose(self, call: int, command: Diagnose, failure: Error | None = None) -> None:
        self._start(call, command, self._subject(command), failure)

    def examine(
        self, generation: Generation, examiner: Examiner, stalled_for: float | None = None
    ) -> None:
        """Diagnoses a job for the daemon itself."""
        command = Diagnose(Viewer(), "", "", None, False, _TIMEOUT)
        self._start(examiner, command, generation, None, stalled_for)

    def _start(
        self,
        call: int | Examiner,
        command: Diagnose,
        subject: Generation | Joiner,
        failure: Error | None,
        stalled_for: float | None = None,
    ) -> None:
        number = next(self._numbers)
        if isinstance(subject, Generation):
            question = Inspect(number, subject.id, "", command.history)
            concerned = _concerned(subject, command.wait)
            nodes = {n: subject.targets[n] for n in concerned if self._is_worth_asking(subject, n)}
        else:
            question = Inspect(number, "", subject.ticket, history=False)
            nodes = {subject.root: subject.target} if subject.root else {}
        timeout = min(command.timeout, _TIMEOUT)
        ask_again_by = self._context.now + timeout - 2 * _ASK_AGAIN_AFTER
        query = _Query(call, command, subject, question, nodes, ask_again_by, failure=failure)
        self._queries[number] = query
        conclude = partial(self._conclude, number)
        if isinstance(call, int):
            self._context.defer(call, timeout, conclude, partial(self._forget, number))
        else:
            query.stalled_for, query.ask_again_by = stalled_for, self._context.now
            query.deadline = self._context.after(timeout, conclude)
        query.timer = self._context.after(
            timeout * _PROBE_AFTER, partial(self._probe, query, timeout * _PROBE_TIMEOUT)
        )
        self._ask(query)

    def _ask(self, query: _Query) -> None:
        query.unanswered = dict(query.nodes)
        for node, target in query.nodes.items():
            self._links.send(node, query.question)
            if target.node:
                self._links.dial(target)
        if not query.nodes:
            self._conclude(query.question.number)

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
        return find_subject("diagnose", command.job, command.viewer, self._jobs, self._joining)

    def on_link_up(self, node: str) -> None:
        for query in self._queries.values():
            if node in query.unanswered:
                self._links.send(node, query.question)

    def on_inspected(self, node: str, message: Inspected) -> None:
        query = self._queries.get(message.number)
        if query and query.unanswered.pop(node, None):
            query.hosts_up.add(node)
            query.states.update((state.rank, state) for state in message.ranks)
            if not query.unanswered:
                self._conclude(message.number)

    def _probe(self, query: _Query, timeout: float) -> None:
        for target in query.unanswered.values():
            if target.node:
                self._context.emit(ProbeHost(query.question.number, target, timeout))

    def on_host_answered(self, event: HostAnswered) -> None:
        if query := self._queries.get(event.number):
            query.hosts_up.add(event.node)

    def _forget(self, number: int) -> None:
        query = self._queries.pop(number)
        self._context.stop(query.timer)
        self._context.stop(query.deadline)

    def _conclude(self, number: int) -> None:
        query = self._queries[number]
        if not query.is_concluding:
            query.is_concluding = True
            # In a queue of its own, since it must not wait for the job's other work.
            self._context.work.add(f"diagnose {query.question.generation}", self._analyse(query))

    def _analyse(self, query: _Query) -> Steps[None]:
        subject, wait, number = query.subject, query.command.wait, query.question.number
        states: dict[int, RankState] = {}
        if isinstance(subject, Joiner):
            states = dict(sorted(query.states.items())) or self._without_a_root(subject)
        else:
            for ranks in chunks(range(subject.size)):
                states.update((rank, _state(query, subject, rank)) for rank in ranks)
                yield
        if number not in self._queries:
            return
        graph = WaitGraph(states, wait.seconds if wait else 0.0, query.stalled_for or STALL_SECONDS)
        lease = self._jobs.leases.get(query.command.lease)
        finding = yield from _find(graph, lease, wait)
        is_unsure = (
            self._context.now < query.ask_again_by
            and graph.has_moving_waits
            and (yield from _may_change(finding, states, lease, wait))
        )
        # The call may have been cancelled meanwhile, or its time have run out.
        if number not in self._queries:
            return
        if is_unsure and self._context.now < query.ask_again_by:
            query.ask_again_by, query.is_concluding = self._context.now, False
            self._context.stop(query.timer)
            query.timer = self._context.after(_ASK_AGAIN_AFTER, partial(self._ask, query))
            return
        if wait and lease:
            shown = [peer for peer in wait.peers if peer in states]
            if (error := finding.error) and not _is_liveness_check(wait):
                announce = lease.generation.announcement(
                    "timed_out", lease.rank, str(error), cause=error.cause
                )
                self._context.emit(announce)
        else:
            shown = list(states)
            if isinstance(subject, Generation) and not query.stalled_for:
                culprits = yield from _add_blamed_by_departed(finding.culprits, subject)
                finding = replace(finding, culprits=culprits)
        listed: list[RankState] = []
        for ranks in chunks(shown, _LISTED_PER_STEP):
            listed += (replace(states[r], waiting_for=graph.first_awaited(r)) for r in ranks)
            yield
        if number in self._queries:
            self._forget(number)
            if isinstance(query.call, int):
                self._context.reply(query.call, _answer(query, finding, tuple(listed)))
            else:
                yield from query.call(_diagnosis(query, finding, tuple(listed)))

    def _without_a_root(self, joiner: Joiner) -> dict[int, RankState]:
        request, target = joiner.request, joiner.target
        root = joiner.root or str(target.addresses[0])
        cause = self._links.dial_error(target).cause if target.addresses else Cause.DAEMON_DOWN
        pid = request.caller.pid if request.caller else 0
        mine = RankState(request.rank, self._context.node, pid, JOINING)
        return {0: RankState(0, root, 0, str(cause))} | {request.rank: mine}


def _answer(query: _Query, finding: Finding, ranks: tuple[RankState, ...]) -> Diagnosis | Error:
    if query.failure:
        return finding.error or query.failure
    return _diagnosis(query, finding, ranks)


def _diagnosis(query: _Query, finding: Finding, ranks: tuple[RankState, ...]) -> Diagnosis:
    if isinstance(subject := query.subject, Generation):
        job, generation, size = subject.roster.job, subject.id, subject.size
    else:
        job, generation, size = subject.job.name, "", subject.request.world_size
    silent = tuple(sorted(query.unanswered))
    return Diagnosis(
        job, generation, size, finding.culprits, finding.cycle, silent, ranks, finding.error
    )


def _is_liveness_check(wait: Wait) -> bool:
    """Whether a rank only asks if its peers are alive, and no call has timed out."""
    return wait.one_sided and bool(wait.peers) and not wait.seconds


def _concerned(generation: Generation, wait: Wait | None) -> Iterable[str]:
    if wait and _is_liveness_check(wait):
        return sorted({generation.node_of(peer) for peer in wait.peers if peer < generation.size})
    return generation.targets


def _find(graph: WaitGraph, lease: Lease | None, wait: Wait | None) -> Steps[Finding]:
    return graph.diagnose_call(lease.rank, wait) if wait and lease else graph.diagnose_job()


def _may_change(
    finding: Finding, states: dict[int, RankState], lease: Lease | None, wait: Wait | None
) -> Steps[bool]:
    """Whether the culprits would differ if the waits that have only just begun were to stall."""
    graph = WaitGraph(states, wait.seconds if wait else 0.0, stalled_for=0.0)
    later = yield from _find(graph, lease, wait)
    return later.culprits != finding.culprits


def _add_blamed_by_departed(
    culprits: tuple[Culprit, ...], generation: Generation
) -> Steps[tuple[Culprit, ...]]:
    """Adds the ranks that others blamed as they left. A failed job leaves no other evidence."""
    by_rank = {culprit.rank: culprit for culprit in culprits}
    for number, (departed, error) in enumerate(generation.gone.copy().items(), 1):
        if number % _LISTED_PER_STEP == 0:
            yield
        if error.cause in (Cause.LEFT, Cause.EXCLUDED) or departed in generation.absent:
            continue
        for rank in error.ranks or [departed]:
            if rank < generation.size and rank not in by_rank:
                node, pid = generation.node_of(rank), generation.roster.members[rank].pid
                by_rank[rank] = Culprit(rank, node, pid, str(error.cause), str(error))
    return tuple(by_rank.values())


def _state(query: _Query, generation: Generation, rank: int) -> RankState:
    node, pid = generation.node_of(rank), generation.roster.members[rank].pid
    reported = query.states.get(rank)
    if rank in generation.gone:
        return RankState(
            rank,
            node,
            pid,
            generation.departure_cause(rank),
            reported.activity if reported else None,
            farewell=str(generation.gone[rank]),
        )
    # A daemon that answers without knowing the job has only just restarted.
    silence = Cause.DAEMON_DOWN if node in query.hosts_up else Cause.LINK_DOWN
    return reported or RankState(rank, node, pid, silence)
