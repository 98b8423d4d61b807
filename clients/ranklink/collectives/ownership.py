"""Which rank looks after which elements, for its server, its pod and the whole group.

A collective works on one vector; where it has blocks, they lie end to end. A reduce-scatter at each
level brings every element to its owner at that level, and an all-gather takes it back. Groups of
unequal size cut the vector in different places, and each piece then has a team of its own.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ranklink.collectives.layout import Tree, addresses, ranks_of


class Interval(NamedTuple):
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


Owners = list[tuple[int, int]]
"""Where each run of elements ends, and whose it is. No run is empty."""

Piece = tuple[Interval, tuple[int, ...]]
"""Some elements, and their owner in each child of a tree."""

Dealer = Callable[[tuple[Tree, ...], int, list[Piece]], Owners]
"""Chooses the owners for a tree, given its height above the servers' and its children's pieces."""


class Team(NamedTuple):
    """Ranks that work together at one level, one from each child."""

    members: tuple[int, ...]
    slices: list[list[Interval]]


class Stage(NamedTuple):
    """One level of the tree, as a rank sees it."""

    node: tuple[Tree, ...]
    owners: Owners
    teams: list[Team]


def cut(interval: Interval, parts: int, grain: int = 1) -> list[Interval]:
    """Nearly equal parts, some perhaps empty. Long ones are multiples of `grain`."""
    start, length = interval.start, interval.length
    if length < 8 * grain * parts:
        grain = 1
    edges = [start + length * part // parts // grain * grain for part in range(parts)]
    return [Interval(*pair) for pair in pairwise([*edges, interval.end])]


def _owner_at(owners: Owners, position: int) -> int:
    return owners[bisect_right(owners, position, key=lambda run: run[0])][1]


def _pieces(children: Sequence[Owners]) -> list[Piece]:
    edges = sorted({0, *(end for owners in children for end, _ in owners)})
    return [
        (Interval(start, end), tuple(_owner_at(owners, start) for owners in children))
        for start, end in pairwise(edges)
    ]


def runs(owners: Owners, interval: Interval) -> Iterator[tuple[Interval, int]]:
    start = interval.start
    index = bisect_right(owners, start, key=lambda run: run[0])
    while start < interval.end:
        end, owner = owners[index]
        yield Interval(start, min(end, interval.end)), owner
        start, index = end, index + 1


def stages_of(tree: tuple[Tree, ...], rank: int, length: int, deal: Dealer) -> list[Stage]:
    """The innermost comes first."""
    stages: list[Stage] = []

    def settle(node: Tree) -> tuple[Owners, int, bool]:
        if isinstance(node, int):
            return [(length, node)], 0, node == rank
        children, heights, have_rank = zip(*map(settle, node), strict=True)
        pieces = _pieces(children) if len(node) > 1 or any(have_rank) else []
        owners = deal(node, heights[0], pieces) if len(node) > 1 else children[0]
        if any(have_rank):
            mine = [piece for piece in pieces if rank in piece[1]]
            stages.append(Stage(node, owners, _teams(mine, owners)))
        return owners, heights[0] + 1, any(have_rank)

    settle(tree)
    return stages


def _teams(pieces: list[Piece], owners: Owners) -> list[Team]:
    teams: dict[tuple[int, ...], Team] = {}
    for interval, members in pieces:
        team = teams.setdefault(members, Team(members, [[] for _ in members]))
        index_of = {member: index for index, member in enumerate(members)}
        for run, owner in runs(owners, interval):
            team.slices[index_of[owner]].append(run)
    return list(teams.values())


def share_out(pieces: list[Piece], takers: Sequence[int], grain: int) -> Owners:
    """Cuts each piece evenly among those members of its team."""
    return [
        (part.end, members[taker])
        for interval, members in pieces
        for part, taker in zip(cut(interval, len(takers), grain), takers, strict=True)
        if part.length
    ]


def blocks_by_position(tree: Tree, width: int) -> Dealer:
    """A rank's block goes to the member in the same position, wrapping round in smaller groups."""
    paths = [path for _, path in sorted(addresses(tree))]

    def handler(node: Tree, path: Sequence[int]) -> int:
        for index in path:
            assert not isinstance(node, int)
            node = node[index % len(node)]
        assert isinstance(node, int)
        return node

    return lambda node, height, _: [
        ((block + 1) * width, handler(node, path[-height - 1 :]))
        for block, path in enumerate(paths)
    ]


def blocks_evenly(groups: tuple[Tree, ...], width: int) -> Dealer:
    """Each group shares out each other group's blocks evenly, cutting them where it must."""
    homes = [path for _, path in sorted(addresses(groups))]
    sizes = [len(ranks_of(group)) for group in groups]

    def deal(node: tuple[Tree, ...], height: int, _: list[Piece]) -> Owners:
        if height > 0:
            return [((block + 1) * width, block) for block in range(len(homes))]
        members = ranks_of(node)
        shares = {
            size: share_out([(Interval(0, size * width), members)], range(len(members)), 1)
            for size in set(sizes)
        }
        return [
            (run.end + (block - position) * width, owner)
            for block, (group, position) in enumerate(homes)
            for run, owner in runs(
                shares[sizes[group]], Interval(position * width, (position + 1) * width)
            )
        ]

    return deal
