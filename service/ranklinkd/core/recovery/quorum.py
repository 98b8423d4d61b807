"""Lets at most one side of a partition go on.

Each side compares its living ranks with those that are cut off from it, and which may be alive.
One side's ranks are among the other's cut-off ones, so the two cannot both be the greater.
"""

from collections.abc import Collection

from ranklink.errors import Cause, Error, PeerLost
from ranklinkd.core.state.tables import Generation
from ranklinkd.core.wording import MAX_RANKS, name_ranks


def refusal(generation: Generation) -> Error | None:
    """Why this side must not go on. Once there is a reason, there always will be."""
    members, latest = generation.roster.members, generation.decision.round

    def counts(rank: int) -> bool:
        # The other side may never have heard of the replacements that have just come.
        return not 0 < members[rank].since == latest

    cut_off = sorted(
        rank
        for rank in generation.departed()
        if generation.departure_cause(rank) == Cause.NODE_LOST and counts(rank)
    )
    if not cut_off:
        return None
    living = [r for r in range(generation.size) if r not in generation.gone and counts(r)]
    ours, theirs = _weight(generation, living), _weight(generation, cut_off)
    if ours > theirs:
        return None
    error = generation.blame(
        PeerLost,
        Cause.NODE_LOST,
        cut_off[0],
        f"is cut off, and this side cannot go on: it has {ours[1]} ranks on {ours[0]} nodes, and "
        f"the side of {name_ranks(cut_off)} may be going on with {theirs[1]} on {theirs[0]}",
    )
    error.ranks = cut_off[:MAX_RANKS]
    return error


def _weight(generation: Generation, ranks: Collection[int]) -> tuple[int, int, int]:
    """More nodes win, then more ranks, then the lowest rank."""
    return len(set(map(generation.node_of, ranks))), len(ranks), -min(ranks, default=0)
