"""The coordinator's side of a round: it gets a ballot from every node, and decides."""

from dataclasses import dataclass, replace
from itertools import chain

from ranklinkd.core.context import Context
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.messages import Awaited, Ballot, Poll, Seek
from ranklinkd.core.records.values import Roster
from ranklinkd.core.records.votes import Proposal, Vote
from ranklinkd.core.recovery import quorum, tally
from ranklinkd.core.state.tables import Generation
from ranklinkd.core.wording import MAX_RANKS
from ranklinkd.core.work import Steps


@dataclass(eq=False, repr=False)
class Coordinator:
    _context: Context
    _links: Links
    _jobs: Jobs

    def decide(self, generation: Generation) -> Steps[Roster | None]:
        """Returns the roster with the round's decision, or asks for what that still needs."""
        round_, known = generation.round, len(generation.gone)
        ballots = {n: b for n, b in round_.ballots.items() if generation.has_living(n)}
        if not any(ballot.votes for ballot in ballots.values()):
            return None
        votes, unheard = yield from self._gather(generation, ballots)
        counted = yield from tally.count(generation, votes)
        vacancies = counted.vacancies()
        chosen = tally.choose(generation, vacancies, chain(*round_.candidates.values()))
        if vacant := [rank for rank in vacancies if rank not in chosen]:
            self._seek(generation)
        decision = counted.decision(generation.decision)
        if decision is None or unheard or (decision.replaced and vacant):
            for vote in (each for each in votes.values() if each.is_overdue):
                lacks = bool(vacant) and vote.proposal is Proposal.RECOVER
                if (
                    ranks := vacant
                    if lacks
                    else counted.missing or unheard or counted.differing(vote)
                ):
                    awaited = Awaited(generation.id, vote.rank, tuple(ranks[:MAX_RANKS]), lacks)
                    self._links.send(generation.node_of(vote.rank), awaited)
                yield
            return None
        root = generation.root
        if root in generation.lost or not self._links.is_up(root):
            root = self._context.node
        decision = replace(decision, id=self._context.new_id(), root=root)
        roster = yield from tally.next_roster(
            generation, decision, chosen if decision.replaced else {}
        )
        # A departure during the steps above has scheduled another count.
        is_current = len(generation.gone) == known
        return roster if is_current and not quorum.refusal(generation) else None

    def _gather(
        self, generation: Generation, ballots: dict[str, Ballot]
    ) -> Steps[tuple[dict[int, Vote], list[int]]]:
        """Returns the votes, and a rank of each node whose ballot is missing or out of date.

        A ballot must list every departure. No node can then take part in a decision without
        the ranks that are cut off, and later in another one with them.
        """
        departures, polled = generation.departures(), generation.round.polled
        departed = {gone.rank for gone in departures}
        votes: dict[int, Vote] = {}
        unheard = []
        for node in filter(generation.has_living, list(generation.targets)):
            if ballot := ballots.get(node):
                votes.update((vote.rank, vote) for vote in ballot.votes)
            if not (ballot and departed <= {gone.rank for gone in ballot.departures}):
                unheard.append(next(generation.living(node)))
                if polled.get(node) != len(departures):
                    polled[node] = len(departures)
                    self._jobs.keep_link(generation, node)
                    self._links.send(node, Poll(*generation.stamp, departures))
            yield
        return votes, unheard

    def _seek(self, generation: Generation) -> None:
        """A replacement may wait at any node of the job. Most are told the job's first root."""
        if generation.round.has_sought:
            return
        generation.round.has_sought = True
        self._links.dial(generation.targets[generation.roster.root])
        seek = Seek(generation.id, generation.job, generation.size)
        for node in generation.targets:
            self._links.send(node, seek)
