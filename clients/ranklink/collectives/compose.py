"""Puts a choice of algorithms together over the levels, as flows of parts of the vector."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from ranklink.collectives import ownership, patterns, thresholds
from ranklink.collectives.layout import Layout, Tree, ranks_of
from ranklink.collectives.names import Algorithm, Choice
from ranklink.collectives.ownership import Interval, Owners, Piece, Team
from ranklink.collectives.patterns import Moves, Pattern, Turn
from ranklink.collectives.schedule import Call, Operation

# Slices start on cache lines, so that two cores never write to the same one.
_LINE_BYTES = 128
_MOST_GROUPS_IN_AHC_RING = 3

STRANDS: dict[Algorithm, tuple[Pattern, ...]] = {
    Algorithm.RING: (patterns.RING,),
    Algorithm.WHOLE_RING: (patterns.RING,),
    Algorithm.PIPELINE: (patterns.RING,),
    Algorithm.DOUBLE_RING: (patterns.RING, patterns.BACKWARD_RING),
    Algorithm.MESH: (patterns.MESH,),
    Algorithm.STAR: (patterns.MESH,),
    Algorithm.HD: (patterns.HALVING_DOUBLING,),
    Algorithm.NHR: (patterns.NHR,),
    Algorithm.NHR_V1: (patterns.NHR_V1,),
    Algorithm.NB: (patterns.BRUCK,),
}
"""Each strand carries an equal share of every slice."""


class Flow(NamedTuple):
    peer: int
    interval: Interval


@dataclass
class Exchange:
    """One round. If it reduces, flows from the rank to itself say when its own data is added."""

    level: int
    reduces: bool = False
    sends: list[Flow] = field(default_factory=list)
    receives: list[Flow] = field(default_factory=list)

    def absorb(self, other: "Exchange") -> None:
        self.sends += other.sends
        self.receives += other.receives


class Tier(NamedTuple):
    level: int
    algorithm: Algorithm


def tiers_of(layout: Layout, choice: Choice) -> tuple[tuple[Tree, ...], list[Tier]]:
    """The tree that a choice works on, and what runs at each of its heights."""
    top = max((level for level, width in enumerate(layout.widths) if width > 1), default=0)
    if {Algorithm.AHC, Algorithm.AHC_BROKE} & set(choice):
        groups = tuple(map(ranks_of, layout.pods)) if top == 2 else layout.servers
        across = Algorithm.RING if len(groups) <= _MOST_GROUPS_IN_AHC_RING else Algorithm.NHR
        return groups, [Tier(max(top - 1, 0), Algorithm.NHR), Tier(top, across)]
    if set(choice) - {Algorithm.NA} == {Algorithm.WHOLE_RING}:
        return ranks_of(layout.pods), [Tier(top, Algorithm.RING)]
    tiers = [
        Tier(level, algorithm if layout.widths[level] > 1 else Algorithm.MESH)
        for level, algorithm in enumerate(choice)
    ]
    for level in (1, 2):
        if tiers[level].algorithm is tiers[level - 1].algorithm is Algorithm.PIPELINE:
            tiers[level - 1] = Tier(level - 1, Algorithm.MESH)
        elif tiers[level].algorithm is Algorithm.PIPELINE:
            tiers[level - 1] = Tier(level - 1, Algorithm.MESH)
    return layout.pods, tiers


def moves_whole(call: Call, algorithm: Algorithm, members: int) -> bool:
    """Whether a level passes the vector along a tree or chain, rather than cut it into slices."""
    if call.operation is Operation.ALL_REDUCE:
        return algorithm is Algorithm.NHR and call.nbytes <= thresholds.TREE_ALL_REDUCE
    is_direct = algorithm in (Algorithm.STAR, Algorithm.RING, Algorithm.DOUBLE_RING)
    return is_direct or members <= 2 or call.nbytes <= thresholds.TREE_ROOTED


def is_one_shot(call: Call, algorithm: Algorithm, members: int) -> bool:
    is_small = call.nbytes * (members - 1) <= thresholds.ONE_SHOT
    return call.operation is Operation.ALL_REDUCE and algorithm is Algorithm.MESH and is_small


class Composer:
    """One rank's exchanges for `width` elements of the buffer, or of each block."""

    def __init__(self, call: Call, layout: Layout, choice: Choice, rank: int, width: int) -> None:
        self._call, self._choice, self._rank = call, choice, rank
        self._tree, self._tiers = tiers_of(layout, choice)
        length, deal = width, self._deal_slices
        if call.operation.has_blocks:
            length, by_position = width * layout.size, ownership.blocks_by_position
            dealer = ownership.blocks_evenly if Algorithm.AHC in choice else by_position
            self._teams = ownership.teams_of(self._tree, rank, length, dealer(self._tree, width))
        else:
            self._teams = ownership.teams_of(self._tree, rank, length, deal)
        self._top = max((h for h, tier in enumerate(self._tiers) if layout.widths[tier.level] > 1 and self._is_shared(h)), default=0)

    def _is_shared(self, height: int) -> bool:
        """Whether any tree of this height has more than one child."""
        nodes: Sequence[Tree] = [self._tree]
        for _ in range(len(self._tiers) - 1 - height):
            nodes = [child for node in nodes if not isinstance(node, int) for child in node]
        return any(not isinstance(node, int) and len(node) > 1 for node in nodes)

    def _deal_slices(self, node: tuple[Tree, ...], height: int, pieces: list[Piece]) -> Owners:
        call, algorithm = self._call, self._tiers[height].algorithm
        is_ahc = Algorithm.AHC in self._choice or Algorithm.AHC_BROKE in self._choice
        takers = STRANDS[algorithm][0].owners(len(node))
        if Algorithm.AHC_BROKE in self._choice and height == 0:
            takers = range(min(len(ranks_of(group)) for group in self._tree))
        elif not is_ahc and moves_whole(call, algorithm, len(node)):
            takers = [self._child_with_root(node) or 0]
        return ownership.share_out(pieces, takers, max(_LINE_BYTES // call.itemsize, 1))

    def _child_with_root(self, node: tuple[Tree, ...]) -> int | None:
        root = self._call.root
        return next((index for index, child in enumerate(node) if root in ranks_of(child)), None)

    def exchanges(self) -> list[Exchange]:
        heights = range(self._top + 1)
        match self._call.operation:
            case Operation.ALL_REDUCE if self._ends_in_one_shot():
                below = heights[:-1]
                return [*self._scatter_reduce(below), self._one_shot(), *self._all_gather(below)]
            case Operation.ALL_REDUCE:
                return self._scatter_reduce(heights) + self._all_gather(heights)
            case Operation.REDUCE:
                return self._scatter_reduce(heights) + _backwards(self._scatter(), reduces=False)
            case Operation.BROADCAST:
                return self._scatter() + self._all_gather(heights)
            case Operation.ALL_GATHER:
                return self._all_gather(heights)
            case Operation.REDUCE_SCATTER:
                return self._scatter_reduce(heights)
            case Operation.SCATTER:
                return self._scatter()
            case _:
                return _backwards(self._scatter(), reduces=False)

    def _ends_in_one_shot(self) -> bool:
        teams = self._teams[self._top]
        members = len(teams[0].members) if teams else 1
        return is_one_shot(self._call, self._tiers[self._top].algorithm, members)

    def _one_shot(self) -> Exchange:
        """Everyone adds up everything, all in the same order."""
        exchange = Exchange(self._tiers[self._top].level, reduces=True)
        for members, slices in self._teams[self._top]:
            for interval in _merged(sorted(part for each in slices for part in each)):
                exchange.sends += [Flow(peer, interval) for peer in members if peer != self._rank]
                exchange.receives += [Flow(peer, interval) for peer in members]
        return exchange

    def _scatter_reduce(self, heights: range) -> list[Exchange]:
        if any(self._is_pipelined(height) for height in heights):
            return _backwards(self._all_gather(heights), reduces=True)
        exchanges = [
            exchange
            for height in heights
            for exchange in self._run(height, lambda pattern: pattern.scatter_reduce)
        ]
        for exchange in exchanges:
            exchange.reduces = True
        return exchanges

    def _is_pipelined(self, height: int) -> bool:
        return height > 0 and self._tiers[height].algorithm is Algorithm.PIPELINE

    def _all_gather(self, heights: range) -> list[Exchange]:
        exchanges: list[Exchange] = []
        for height in reversed(heights):
            if self._is_pipelined(height):
                exchanges += self._pipeline(height)
            elif height + 1 not in heights or not self._is_pipelined(height + 1):
                exchanges += self._run(height, lambda pattern: pattern.gather)
        return exchanges

    def _pipeline(self, height: int) -> list[Exchange]:
        """A ring, with the mesh below it passing on each part as soon as the ring has brought it."""
        node = self._ancestor(height)
        ring = self._run(height, lambda pattern: pattern.gather)
        exchanges = [Exchange(self._tiers[height].level) for _ in node]
        for exchange, turn in zip(exchanges, ring, strict=False):
            exchange.absorb(turn)
        mine = next(index for index, child in enumerate(node) if self._rank in ranks_of(child))
        for members, slices in self._teams[height - 1]:
            for member, intervals in zip(members, slices, strict=True):
                for source, part in self._sources(height, member, intervals):
                    exchange = exchanges[(mine - source) % len(node)]
                    if member == self._rank:
                        exchange.sends += [Flow(peer, part) for peer in members if peer != member]
                    else:
                        exchange.receives.append(Flow(member, part))
        return exchanges

    def _ancestor(self, height: int) -> tuple[Tree, ...]:
        node = self._tree
        for _ in range(len(self._tiers) - 1 - height):
            child = next(child for child in node if self._rank in ranks_of(child))
            assert not isinstance(child, int)
            node = child
        return node

    def _scatter(self) -> list[Exchange]:
        exchanges: list[Exchange] = []
        for height in range(self._top + 1):
            if (root := self._child_with_root(self._ancestor(height))) is not None:
                exchanges += self._run(height, partial(_scatter_from, root))
        return exchanges

    def _run(self, height: int, phase: Callable[[Pattern], patterns.Turns]) -> list[Exchange]:
        """All of a level's teams and strands keep step."""
        level, algorithm = self._tiers[height]
        strands = STRANDS[algorithm]
        exchanges: list[Exchange] = []
        for team in self._teams[height]:
            for strand, pattern in enumerate(strands):
                turns = phase(pattern)(len(team.members), team.members.index(self._rank))
                exchanges += [Exchange(level) for _ in turns[len(exchanges) :]]
                for exchange, turn in zip(exchanges, turns, strict=True):
                    exchange.sends += _flows(team, turn.sends, strand, len(strands))
                    exchange.receives += _flows(team, turn.receives, strand, len(strands))
        return exchanges


def _scatter_from(root: int, pattern: Pattern) -> patterns.Turns:
    return partial(patterns.scatter, pattern, root=root)


def _flows(team: Team, moves: Moves, strand: int, strands: int) -> list[Flow]:
    flows = []
    for peer, numbers in moves:
        parts = [part for number in numbers for part in team.slices[number]]
        if strands > 1:
            parts = [ownership.cut(part, strands)[strand] for part in parts]
        flows += [Flow(team.members[peer], part) for part in _merged(parts)]
    return flows


def _merged(parts: Iterable[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for part in parts:
        if merged and merged[-1].end == part.start:
            merged[-1] = Interval(merged[-1].start, part.end)
        elif part.end > part.start:
            merged.append(part)
    return merged


def _backwards(exchanges: list[Exchange], *, reduces: bool) -> list[Exchange]:
    return [Exchange(e.level, reduces, e.receives, e.sends) for e in reversed(exchanges)]
