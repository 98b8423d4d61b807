"""Every node's side of a round: it holds its ranks' Vote calls, and sends them on as a ballot."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ranklink.errors import Cause, Error, InvalidArgument, StaleHandle, Timeout
from ranklinkd.core.context import Context
from ranklinkd.core.diagnosis.diagnoser import Diagnoser
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.activity import Wait
from ranklinkd.core.records.events import CastVote
from ranklinkd.core.records.messages import Awaited, Ballot
from ranklinkd.core.records.reports import Departure, Voted
from ranklinkd.core.records.votes import Proposal, Vote
from ranklinkd.core.recovery import quorum
from ranklinkd.core.state.rounds import Round, Voter
from ranklinkd.core.state.tables import Generation, Lease
from ranklinkd.core.wording import name_ranks
from ranklinkd.core.work import Steps, chunks

# How long a call that has timed out waits for the coordinator to say who holds it up.
_ANSWER_SECONDS = 0.4


@dataclass(eq=False, repr=False)
class Voting:
    _context: Context
    _links: Links
    _diagnoser: Diagnoser
    _on_change: Callable[[Generation], None]

    def cast(self, call: int, lease: Lease, command: CastVote, deadline: float) -> None:
        generation, decision = lease.generation, lease.generation.decision
        if generation.leases.get(lease.rank) is not lease:
            raise _departed(generation, lease.rank)
        if command.round + 1 == decision.round:
            self._context.reply(call, _answer(generation))
            return
        if (command.round, command.decision) != (decision.round, decision.id):
            raise StaleHandle(
                f"{command.proposal}: the job has gone on without rank {lease.rank}, whose last "
                f"decision is {command.decision!r} in round {command.round}; expected "
                f"{decision.id!r} in round {decision.round}"
            )
        voter = Voter(call, _checked(lease, command), self._context.now)
        if earlier := generation.round.voters.get(lease.rank):
            text = f"{earlier.vote.proposal}: the rank has voted again; expected one call at a time"
            self._context.reply(earlier.call, InvalidArgument(text))
        generation.round.voters[lease.rank] = voter
        self._defer(generation, voter, deadline - self._context.now, self._ask_whom_to_blame)
        self._on_change(generation)

    def _defer(
        self,
        generation: Generation,
        voter: Voter,
        timeout: float,
        on_timeout: Callable[[Generation, Voter], None],
    ) -> None:
        withdraw = partial(self._withdraw, generation, voter)
        self._context.defer(voter.call, timeout, partial(on_timeout, generation, voter), withdraw)

    def _withdraw(self, generation: Generation, voter: Voter) -> None:
        if generation.round.voters.get(voter.vote.rank) is voter:
            del generation.round.voters[voter.vote.rank]
            self._on_change(generation)

    def _ask_whom_to_blame(self, generation: Generation, voter: Voter) -> None:
        voter.vote = replace(voter.vote, is_overdue=True)
        self._defer(generation, voter, _ANSWER_SECONDS, self._blame_coordinator)
        self._on_change(generation)

    def _blame_coordinator(self, generation: Generation, voter: Voter) -> None:
        rank = next(generation.living(generation.coordinator), voter.vote.rank)
        silence = self._links.dial_error(generation.target_of(rank))
        problem = f"is on the node that counts the votes, and {silence}"
        self._time_out(generation, voter, generation.blame(Timeout, silence.cause, rank, problem))

    def on_awaited(self, generation: Generation, awaited: Awaited) -> None:
        voter = generation.round.voters.get(awaited.voter)
        if not (voter and voter.vote.is_overdue):
            return
        if awaited.need_replacements:
            self._withdraw(generation, voter)
            self._context.reply(voter.call, _not_replaced(generation, awaited.ranks))
        else:
            problem = "has not made the matching call"
            error = generation.blame(Timeout, Cause.NOT_CALLING, awaited.ranks[0], problem)
            error.ranks = list(awaited.ranks)
            self._time_out(generation, voter, error)

    def _time_out(self, generation: Generation, voter: Voter, error: Error) -> None:
        self._withdraw(generation, voter)
        waited = self._context.now - voter.since
        wait = Wait(voter.vote.proposal, tuple(error.ranks), seconds=waited, stalled=waited)
        if lease := generation.leases.get(voter.vote.rank):
            self._diagnoser.explain(voter.call, lease, wait, error)
        else:
            self._context.reply(voter.call, _departed(generation, voter.vote.rank))

    def send_ballot(self, generation: Generation) -> None:
        """Fails the calls that can never be answered, and sends the rest if they have changed."""
        round_ = generation.round
        refusal = quorum.refusal(generation) if round_.voters else None
        for rank in list(round_.voters):
            if error := _departed(generation, rank) if rank in generation.gone else refusal:
                self._context.reply(round_.voters.pop(rank).call, error)
        if not (round_.voters or round_.is_polled or round_.sent):
            return
        votes = tuple(voter.vote for voter in round_.voters.values())
        ballot = Ballot(*generation.stamp, generation.departures(), votes)
        coordinator = generation.coordinator
        if coordinator and round_.sent != (coordinator, ballot):
            round_.sent = coordinator, ballot
            self._links.send(coordinator, ballot)

    def answer(self, generation: Generation, decided: Round) -> None:
        answer = _answer(generation)
        outcomes = {
            voter.call: answer if rank in generation.leases else _departed(generation, rank)
            for rank, voter in decided.voters.items()
        }

        def reply() -> Steps[None]:
            for calls in chunks(list(outcomes)):
                for call in calls:
                    self._context.reply(call, outcomes[call])
                yield

        # The ranks are first told of any departures that are still in the job's queue.
        self._context.work.add(generation.id, reply())


def _checked(lease: Lease, command: CastVote) -> Vote:
    generation, proposal = lease.generation, command.proposal
    lists = {"exclude": command.exclude, "absent": command.absent, "broken": command.broken}
    for parameter, ranks in lists.items():
        if (highest := max(ranks, default=0)) >= generation.size:
            expected = f"0 to {generation.size - 1}"
            raise InvalidArgument.of(proposal, f"a rank in {parameter}", highest, expected)
    if command.exclude and proposal is not Proposal.SHRINK:
        raise InvalidArgument.of(proposal, "exclude", list(command.exclude), "none but in shrink")
    allowed = generation.absent if proposal is Proposal.RECOVER else frozenset()
    if not allowed.issuperset(command.absent):
        expected = "none but in recover, and there only ranks that the last decision has as absent"
        raise InvalidArgument.of(proposal, "absent", list(command.absent), expected)
    absent = tuple(sorted(set(command.absent)))
    return Vote(lease.rank, proposal, command.flag, command.exclude, absent, command.broken)


def _answer(generation: Generation) -> Voted:
    decision = generation.decision
    departures = tuple(Departure(rank, generation.gone[rank]) for rank in generation.departed())
    return Voted(decision, generation.roster if decision.replaced else None, departures)


def _departed(generation: Generation, rank: int) -> StaleHandle:
    reason = generation.gone.get(rank) or "it has been replaced"
    return StaleHandle(f"the rank is no longer in the job: {reason}", ranks=[rank])


def _not_replaced(generation: Generation, ranks: tuple[int, ...]) -> Timeout:
    return Timeout(
        f"no replacement for {name_ranks(ranks)} of job {generation.roster.job!r} has joined; "
        "start one with init(replace=True) and the same rank, world size, job name, root, and "
        "secret or user, or call shrink",
        cause=Cause.NEVER_JOINED,
        ranks=ranks,
    )
