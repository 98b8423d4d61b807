"""Which rank looks after which elements, for its server, its pod and the whole group.

A collective works on one vector; where it has blocks, they lie end to end. A reduce-scatter at each
level brings every element to its owner at that level, and an all-gather takes it back. Groups of
unequal size cut the vector in different places, and each piece then has a team of its own.
"""

from bisect import bisect_right
from collections import defaultdict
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
    slices: dict[int, list[Interval]]
    """By the member's index, in order. One that owns nothing has no entry."""


class Stage(NamedTuple):
    """One level of the tree, as a rank sees it."""

    node: tuple[Tree, ...]
    owners: Owners
    teams: list[Team]


def cut(interval: Interval, parts: int, grain: int = 1) -> list[int]:
    """The edges of nearly equal parts, some perhaps empty. Long ones are multiples of `grain`."""
    start, length = interval.start, interval.length
    if length < 8 * grain * parts:
        grain = 1
    return [*(start + length * n // parts // grain * grain for n in range(parts)), interval.end]


def _pieces(children: Sequence[Owners]) -> list[Piece]:
    ends = sorted({end for owners in children for end, _ in owners})
    place = {end: number for number, end in enumerate(ends, 1)}
    columns = []
    for owners in children:
        column: list[int] = []
        for end, owner in owners:
            column += [owner] * (place[end] - len(column))
        columns.append(column)
    return list(zip(map(Interval, [0, *ends], ends), zip(*columns, strict=True), strict=True))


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

    def settle(node: Tree, height: int) -> Owners:
        assert not isinstance(node, int)
        found = len(stages)
        if height:
            pieces = _pieces([settle(child, height - 1) for child in node])
        else:
            pieces = [(Interval(0, length), ranks_of(node))]
        if len(node) > 1:
            owners = deal(node, height, pieces)
        else:
            owners = [(interval.end, owner) for interval, (owner,) in pieces]
        if len(stages) > found or rank in node:
            mine = [piece for piece in pieces if rank in piece[1]]
            stages.append(Stage(node, owners, _teams(mine, owners)))
        return owners

    settle(tree, len(next(addresses(tree))[1]) - 1)
    return stages


def _teams(pieces: list[Piece], owners: Owners) -> list[Team]:
    teams: dict[tuple[int, ...], dict[int, list[Interval]]] = {}
    for interval, members in pieces:
        slices = teams.setdefault(members, {})
        for run, owner in runs(owners, interval):
            slices.setdefault(owner, []).append(run)
    return _numbered(teams)


def _numbered(teams: dict[tuple[int, ...], dict[int, list[Interval]]]) -> list[Team]:
    return [
        Team(members, {n: slices[member] for n, member in enumerate(members) if member in slices})
        for members, slices in teams.items()
    ]


def share_out(pieces: list[Piece], takers: Sequence[int], grain: int) -> Owners:
    """Cuts each piece evenly among those members of its team."""
    return [
        (end, members[taker])
        for part, members in pieces
        for (start, end), taker in zip(pairwise(cut(part, len(takers), grain)), takers, strict=True)
        if start < end
    ]


def _handler(node: Tree, position: Sequence[int]) -> int:
    for index in position:
        assert not isinstance(node, int)
        node = node[index % len(node)]
    assert isinstance(node, int)
    return node


def stages_by_position(tree: tuple[Tree, ...], rank: int, width: int) -> list[Stage]:
    """A rank's block goes to the member in the same position, wrapping round in smaller groups.

    That needs no look at other servers' owners, each of which has an entry for every block.
    """
    paths = [path for _, path in sorted(addresses(tree))]
    stages: list[Stage] = []
    node: Tree = tree
    for depth, own in enumerate(paths[rank]):
        assert not isinstance(node, int)
        owners = [((n + 1) * width, _handler(node, path[depth:])) for n, path in enumerate(paths)]
        blocks = defaultdict(list)
        for block, path in enumerate(paths):
            blocks[path[depth + 1 :]].append(block)
        teams: dict[tuple[int, ...], dict[int, list[Interval]]] = {}
        for position, numbers in blocks.items():
            if _handler(node[own], position) == rank:
                slices = teams.setdefault(tuple(_handler(child, position) for child in node), {})
                for end, owner in (owners[number] for number in numbers):
                    slices.setdefault(owner, []).append(Interval(end - width, end))
        stages.insert(0, Stage(node, owners, _numbered(teams)))
        node = node[own]
    return stages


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
