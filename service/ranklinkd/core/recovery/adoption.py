"""Brings a node's generation up to a decision: who is out of the job, and who is new in it."""

from dataclasses import dataclass
from itertools import chain

from ranklink.errors import Cause, PeerLost
from ranklinkd.core.context import Context
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.records.effects import Announce
from ranklinkd.core.records.reports import UserEvent
from ranklinkd.core.records.values import Roster
from ranklinkd.core.records.votes import Proposal
from ranklinkd.core.state.tables import Generation, Returning
from ranklinkd.core.wording import name_ranks
from ranklinkd.core.work import Steps, chunks

_RANKS_PER_STEP = 512


@dataclass(eq=False, repr=False)
class Adoption:
    _context: Context
    _jobs: Jobs

    def keeps_a_rank_here(self, generation: Generation, roster: Roster) -> bool:
        out = {*roster.decision.absent, *roster.decision.excluded}
        return any(
            rank not in out
            and roster.members[rank].ticket == generation.roster.members[rank].ticket
            for rank in generation.living(self._context.node)
        )

    def remove_ranks(self, generation: Generation, roster: Roster) -> Steps[list[int]]:
        """Ends the ranks that the roster is without. Returns those that it has replaced.

        It compares the rosters, since a node with no rank in the job may have missed decisions.
        """
        before, after, decision = generation.roster.members, roster.members, roster.decision
        replaced = []
        for ranks in chunks(range(generation.size) if after is not before else (), _RANKS_PER_STEP):
            replaced += [rank for rank in ranks if after[rank].ticket != before[rank].ticket]
            yield
        for ranks in chunks(list(chain(decision.excluded, decision.absent, replaced))):
            for rank in ranks:
                if rank not in generation.gone:
                    problem = "has been excluded from the job"
                    error = generation.blame(PeerLost, Cause.EXCLUDED, rank, problem)
                    yield from self._jobs.record_departure(generation, rank, error)
            yield
        return replaced

    def install(self, generation: Generation, roster: Roster, replaced: list[int]) -> None:
        here, was_absent = self._context.node, generation.absent
        was_out = not generation.has_living(here)
        generation.set_roster(roster)
        for rank in replaced:
            generation.last_activity.pop(rank, None)
            if rank not in generation.absent:
                del generation.gone[rank]
                if generation.node_of(rank) == here:
                    generation.returning[rank] = Returning()
        if was_out and generation.has_living(here):
            # This node may have been the one that was cut off. The others resend their departures.
            for rank in generation.departed():
                if generation.departure_cause(rank) == Cause.NODE_LOST:
                    del generation.gone[rank]
            generation.lost.clear()
        generation.lost -= {generation.node_of(r) for r in replaced if r not in generation.gone}
        generation.unrelayed = [rank for rank in generation.unrelayed if rank in generation.gone]
        for lease in generation.leases.values() if replaced else ():
            lease.routes.clear()
        self._jobs.resume(generation)
        self._announce(generation, sorted(generation.absent - was_absent))

    def _announce(self, generation: Generation, removed: list[int]) -> None:
        decision, job = generation.decision, generation.roster.job
        if decision.proposal == Proposal.SHRINK:
            kind, change = "shrunk", f", without {name_ranks(removed)}" if removed else ""
        elif decision.proposal == Proposal.RECOVER:
            replaced = decision.replaced
            kind, change = "recovered", f", with {name_ranks(replaced)} new" if replaced else ""
        else:
            return
        message = f"goes on as {generation.size - len(generation.absent)} ranks{change}"
        self._context.log("info", f"job {kind}", job=job, generation=generation.id, change=message)
        self._context.emit(Announce(UserEvent(kind, message, job, generation.id), generation.uids))
