"""Joins the levels' patterns into rounds that send and receive intervals of the vector."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from ranklink.collectives import ownership, patterns, thresholds
from ranklink.collectives.algorithms import Algorithm, Choice
from ranklink.collectives.layout import Layout, Tree, ranks_of
from ranklink.collectives.ownership import Interval, Owners, Piece, Team
from ranklink.collectives.patterns import Moves, Pattern
from ranklink.collectives.schedule import Call, Operation

# Slices start on cache lines, so that two cores never write to the same one.
_LINE_BYTES = 128
_MAX_GROUPS_IN_AHC_RING = 3

PATTERNS: dict[Algorithm, tuple[Pattern, ...]] = {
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
"""Where an algorithm has several patterns, each carries an equal share of every slice."""


class Flow(NamedTuple):
    """An interval that goes to a peer, or comes from it."""

    peer: int
    interval: Interval


@dataclass
class Exchange:
    """One round. If it reduces, a receive from the rank itself marks when its own data is added."""

    reduces: bool = False
    sends: list[Flow] = field(default_factory=list)
    receives: list[Flow] = field(default_factory=list)


def tree_of(layout: Layout, choice: Choice) -> tuple[tuple[Tree, ...], list[Algorithm]]:
    """The tree that a choice works on, and the algorithm for each height, innermost first."""
    tree: tuple[Tree, ...] = layout.pods
    algorithms = [
        algorithm if width > 1 else Algorithm.MESH
        for algorithm, width in zip(choice, layout.widths, strict=True)
    ]
    if choice.is_ahc:
        tree = tuple(map(ranks_of, layout.pods)) if layout.top == 2 else layout.servers
        across = Algorithm.RING if len(tree) <= _MAX_GROUPS_IN_AHC_RING else Algorithm.NHR
        algorithms = [Algorithm.NHR, across]
    elif set(choice) - {Algorithm.NA} == {Algorithm.WHOLE_RING}:
        tree, algorithms = ranks_of(tree), [Algorithm.RING]
    while len(tree) == 1 and not isinstance(tree[0], int):
        tree, algorithms = tree[0], algorithms[:-1]
    for height in reversed(range(len(algorithms) - 1)):
        if algorithms[height + 1] is Algorithm.PIPELINE:
            algorithms[height] = Algorithm.MESH
    return tree, algorithms


def moves_whole(call: Call, algorithm: Algorithm, members: int) -> bool:
    """Whether a level passes the vector along a tree or chain, rather than cut it into slices."""
    if call.operation is Operation.ALL_REDUCE:
        if algorithm is Algorithm.MESH:
            return members > thresholds.ONE_SHOT_MEMBERS and call.nbytes <= thresholds.HUB
        return algorithm is Algorithm.NHR and call.nbytes <= thresholds.TREE_ALL_REDUCE
    is_direct = algorithm in (Algorithm.STAR, Algorithm.RING, Algorithm.DOUBLE_RING)
    return is_direct or members <= 2 or call.nbytes <= thresholds.TREE_ROOTED


def grain_of(call: Call) -> int:
    """The elements to whose multiples slices are cut."""
    return max(_LINE_BYTES // call.itemsize, 1)


def is_one_shot(call: Call, algorithm: Algorithm, members: int) -> bool:
    sent = call.nbytes * (members - 1)
    is_small = members <= thresholds.ONE_SHOT_MEMBERS and sent <= thresholds.ONE_SHOT
    return call.operation is Operation.ALL_REDUCE and algorithm is Algorithm.MESH and is_small


class Composer:
    """One rank's exchanges for `width` elements of the buffer, or of each block."""

    def __init__(self, call: Call, layout: Layout, choice: Choice, rank: int, width: int) -> None:
        self._call, self._choice, self._rank = call, choice, rank
        self._tree, self._algorithms = tree_of(layout, choice)
        if not call.operation.has_blocks:
            self._stages = ownership.stages_of(self._tree, rank, width, self._assign_slices)
        elif Algorithm.AHC in choice and len(self._algorithms) > 1:
            assign = ownership.blocks_evenly(self._tree, width)
            self._stages = ownership.stages_of(self._tree, rank, width * layout.size, assign)
        else:
            self._stages = ownership.stages_by_position(self._tree, rank, width)

    @cached_property
    def _smallest_group(self) -> int:
        return min(len(ranks_of(group)) for group in self._tree)

    def _assign_slices(self, node: tuple[Tree, ...], height: int, pieces: list[Piece]) -> Owners:
        call, algorithm = self._call, self._algorithms[height]
        indexes = PATTERNS[algorithm][0].owners(len(node))
        if Algorithm.AHC_BROKE in self._choice and height + 1 < len(self._algorithms):
            indexes = range(self._smallest_group)
        elif not self._choice.is_ahc and moves_whole(call, algorithm, len(node)):
            indexes = [_child_with(node, call.root) or 0]
        return ownership.share_out(pieces, indexes, grain_of(call))

    def exchanges(self) -> list[Exchange]:
        heights = range(len(self._algorithms))
        if (members := len(self._tree)) == 1:
            return []
        match self._call.operation:
            case Operation.ALL_REDUCE if is_one_shot(self._call, self._algorithms[-1], members):
                below = heights[:-1]
                return [*self._reduce_scatter(below), self._one_shot(), *self._all_gather(below)]
            case Operation.ALL_REDUCE:
                return self._reduce_scatter(heights) + self._all_gather(heights)
            case Operation.REDUCE:
                return self._reduce_scatter(heights) + _backwards(self._scatter(), reduces=False)
            case Operation.BROADCAST:
                return self._broadcast(heights)
            case Operation.ALL_GATHER:
                return self._all_gather(heights)
            case Operation.REDUCE_SCATTER:
                return self._reduce_scatter(heights)
            case Operation.SCATTER:
                return self._scatter()
            case _:
                return _backwards(self._scatter(), reduces=False)

    def _broadcast(self, heights: range) -> list[Exchange]:
        """A scatter and an all-gather. The root has the whole vector, so it receives nothing."""
        exchanges, root = self._scatter() + self._all_gather(heights), self._call.root
        for exchange in exchanges:
            exchange.sends = [flow for flow in exchange.sends if flow.peer != root]
            if self._rank == root:
                exchange.receives = []
        return exchanges

    def _one_shot(self) -> Exchange:
        """Every member reduces the whole vector, in the same order, and so gets the same bits."""
        exchange = Exchange(reduces=True)
        for members, slices in self._stages[-1].teams:
            for interval in _merged(sorted(part for each in slices.values() for part in each)):
                exchange.sends += [Flow(peer, interval) for peer in members if peer != self._rank]
                exchange.receives += [Flow(peer, interval) for peer in members]
        return exchange

    def _reduce_scatter(self, heights: range) -> list[Exchange]:
        if any(self._is_pipelined(height) for height in heights):
            return _backwards(self._all_gather(heights), reduces=True)
        return [
            exchange
            for height in heights
            for exchange in self._run(height, lambda pattern: pattern.reduce_scatter, reduces=True)
        ]

    def _is_pipelined(self, height: int) -> bool:
        return height > 0 and self._algorithms[height] is Algorithm.PIPELINE

    def _all_gather(self, heights: range) -> list[Exchange]:
        exchanges: list[Exchange] = []
        for height in reversed(heights):
            if self._is_pipelined(height):
                exchanges += self._pipeline(height)
            elif height + 1 not in heights or not self._is_pipelined(height + 1):
                exchanges += self._run(height, lambda pattern: pattern.gather)
        return exchanges

    def _pipeline(self, height: int) -> list[Exchange]:
        """A ring, and a mesh below it that passes on each part as soon as it has come."""
        node, owners, _ = self._stages[height]
        exchanges = self._run(height, lambda pattern: pattern.gather)
        exchanges += [Exchange() for _ in node[len(exchanges) :]]
        child_of = {rank: index for index, child in enumerate(node) for rank in ranks_of(child)}
        for members, slices in self._stages[height - 1].teams:
            for index, intervals in slices.items():
                member = members[index]
                for part, owner in (
                    run for each in intervals for run in ownership.runs(owners, each)
                ):
                    exchange = exchanges[(child_of[member] - child_of[owner]) % len(node)]
                    if member == self._rank:
                        exchange.sends += [Flow(peer, part) for peer in members if peer != member]
                    else:
                        exchange.receives.append(Flow(member, part))
        return exchanges

    def _scatter(self) -> list[Exchange]:
        exchanges: list[Exchange] = []
        for height, stage in enumerate(self._stages):
            if (root := _child_with(stage.node, self._call.root)) is not None:
                exchanges += self._run(height, partial(_scatter_from, root))
        return exchanges

    def _run(
        self, height: int, phase: Callable[[Pattern], patterns.Turns], *, reduces: bool = False
    ) -> list[Exchange]:
        """Runs one phase at one level. Its teams and patterns share the same rounds."""
        used = PATTERNS[self._algorithms[height]]
        exchanges: list[Exchange] = []
        for team in self._stages[height].teams:
            for share, pattern in enumerate(used):
                turns = phase(pattern)(len(team.members), team.members.index(self._rank))
                exchanges += [Exchange() for _ in turns[len(exchanges) :]]
                for exchange, turn in zip(exchanges, turns, strict=True):
                    exchange.reduces = reduces and not turn.is_result
                    exchange.sends += _flows(team, turn.sends, share, len(used))
                    exchange.receives += _flows(team, turn.receives, share, len(used))
        return exchanges


def _child_with(node: tuple[Tree, ...], rank: int) -> int | None:
    return next((index for index, child in enumerate(node) if rank in ranks_of(child)), None)


def _scatter_from(root: int, pattern: Pattern) -> patterns.Turns:
    return partial(patterns.scatter, pattern, root=root)


def _flows(team: Team, moves: Moves, share: int, shares: int) -> list[Flow]:
    flows, slices = [], team.slices
    for peer, numbers in moves:
        parts = [part for number in numbers if number in slices for part in slices[number]]
        if shares > 1:
            parts = [Interval(*ownership.cut(part, shares)[share : share + 2]) for part in parts]
        flows += [Flow(team.members[peer], part) for part in _merged(parts)]
    return flows


def _merged(parts: Iterable[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for part in parts:
        if merged and merged[-1].end == part.start:
            merged[-1] = Interval(merged[-1].start, part.end)
        elif part.length:
            merged.append(part)
    return merged


def _backwards(exchanges: list[Exchange], *, reduces: bool) -> list[Exchange]:
    return [Exchange(reduces, e.receives, e.sends) for e in reversed(exchanges)]
