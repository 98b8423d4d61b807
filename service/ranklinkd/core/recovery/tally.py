"""Turns a round's votes into its decision."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ranklinkd.core.records.values import Decision, Roster
from ranklinkd.core.records.votes import Candidate, Proposal, Vote
from ranklinkd.core.state.tables import Generation
from ranklinkd.core.work import Steps, chunks

_RANKS_PER_STEP = 256


@dataclass(frozen=True, slots=True)
class Tally:
    votes: list[Vote]
    """The survivors'."""
    missing: list[int]
    """The survivors that have not voted."""
    excluded: set[int]
    out: set[int]
    """The ranks that have gone or are excluded."""

    def vacancies(self) -> list[int]:
        """The ranks that need a replacement, if any survivor asks for that."""
        vote = next((each for each in self.votes if each.proposal is Proposal.RECOVER), None)
        return sorted(self.out.difference(vote.absent)) if vote else []

    def differing(self, vote: Vote) -> list[int]:
        asked = vote.proposal, vote.absent
        return [each.rank for each in self.votes if (each.proposal, each.absent) != asked]

    def decision(self, before: Decision) -> Decision | None:
        """All but its id and root. Ranks that have asked for more than they get vote again."""
        if self.missing:
            return None
        votes, proposals = self.votes, {vote.proposal for vote in self.votes}
        made = Decision(
            before.round + 1, absent=before.absent, excluded=tuple(sorted(self.excluded))
        )
        if Proposal.AGREE in proposals:
            # A rank that wants a new group has met a failure.
            flag = proposals == {Proposal.AGREE} and all(vote.flag for vote in votes)
            return replace(made, proposal=Proposal.AGREE, flag=flag)
        broken = tuple(vote.rank for vote in votes if not self.out.issuperset(vote.broken))
        made = replace(made, reconnecting=broken)
        if Proposal.RESUME in proposals:
            return replace(made, proposal=Proposal.RESUME)
        if Proposal.RECOVER not in proposals:
            return replace(made, proposal=Proposal.SHRINK, absent=tuple(sorted(self.out)))
        # Ranks that give up on a replacement, and shrink, do so one by one.
        if self.differing(votes[0]):
            return None
        replaced = tuple(self.vacancies())
        return replace(made, proposal=Proposal.RECOVER, absent=votes[0].absent, replaced=replaced)


def count(generation: Generation, votes: Mapping[int, Vote]) -> Steps[Tally]:
    gone = set(generation.gone)
    excluded: set[int] = set()
    # Where two ranks exclude each other, the lower one stays.
    for ranks in chunks(sorted(votes), _RANKS_PER_STEP):
        for rank in ranks:
            if rank not in gone and rank not in excluded:
                excluded.update(votes[rank].exclude)
        yield
    out = gone | excluded
    counted, missing = [], []
    for numbers in chunks(range(generation.size), _RANKS_PER_STEP):
        counted += [votes[rank] for rank in numbers if rank not in out and rank in votes]
        missing += [rank for rank in numbers if rank not in out and rank not in votes]
        yield
    return Tally(counted, missing, excluded - gone, out)


def choose(
    generation: Generation, ranks: Iterable[int], candidates: Iterable[Candidate]
) -> dict[int, Candidate]:
    """The first candidate for each of those ranks that has one."""
    members, wanted = generation.roster.members, set(ranks)
    chosen: dict[int, Candidate] = {}
    for each in candidates:
        # A replacement that has died at once may still be on offer.
        if each.rank in wanted and each.member.ticket != members[each.rank].ticket:
            chosen.setdefault(each.rank, each)
    return chosen


def next_roster(
    generation: Generation, decision: Decision, chosen: Mapping[int, Candidate]
) -> Steps[Roster]:
    roster = generation.roster
    if not chosen:
        return replace(roster, decision=decision)
    sites = {site.node: site for site in roster.sites}
    for each in chosen.values():
        # The keys of a living rank's channels hold its node's addresses, which must stay.
        if not generation.has_living(each.site.node):
            sites[each.site.node] = each.site
    nodes = [site.node for site in roster.sites]
    placed = [nodes[member.site] for member in roster.members]
    for rank, each in chosen.items():
        placed[rank] = each.site.node
    used = {roster.root, decision.root, *placed}
    numbers = {node: number for number, node in enumerate(n for n in sites if n in used)}
    members = []
    for ranks in chunks(range(generation.size), _RANKS_PER_STEP):
        for rank in ranks:
            member = roster.members[rank]
            if rank in chosen:
                member = chosen[rank].member._replace(since=decision.round)
            members.append(member._replace(site=numbers[placed[rank]]))
        yield
    return replace(
        roster,
        sites=tuple(map(sites.__getitem__, numbers)),
        members=tuple(members),
        decision=decision,
    )
