"""Which rank owns which elements, within its server, its pod and the whole group.

A collective works on one vector; where it has blocks, they lie end to end. A reduce-scatter at each
level brings every element to its owner at that level, and an all-gather takes it back. Servers or
pods of unequal size cut the vector at different points, and each piece then has a team of its own.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ranklink.collectives.layout import Tree, positions_in, ranks_of


class Interval(NamedTuple):
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


Owners = list[tuple[int, int]]
"""The end and the owner of each run of elements. No run is empty."""

Piece = tuple[Interval, tuple[int, ...]]
"""Some elements, and their owner in each child of a tree."""

Assign = Callable[[tuple[Tree, ...], int, list[Piece]], Owners]
"""Chooses the owners within a subtree, given its height (0 for a server) and its pieces."""


class Team(NamedTuple):
    """Ranks that work together at one level, one from each child."""

    members: tuple[int, ...]
    slices: dict[int, list[Interval]]
    """What each member owns, by its index. A member that owns nothing has no entry."""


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
    number_of = {end: number for number, end in enumerate(ends, 1)}
    columns = []
    for owners in children:
        column: list[int] = []
        for end, owner in owners:
            column += [owner] * (number_of[end] - len(column))
        columns.append(column)
    return list(zip(map(Interval, [0, *ends], ends), zip(*columns, strict=True), strict=True))


def runs(owners: Owners, interval: Interval) -> Iterator[tuple[Interval, int]]:
    start = interval.start
    index = bisect_right(owners, start, key=lambda run: run[0])
    while start < interval.end:
        end, owner = owners[index]
        yield Interval(start, min(end, interval.end)), owner
        start, index = end, index + 1


def stages_of(tree: tuple[Tree, ...], rank: int, length: int, assign: Assign) -> list[Stage]:
    """The stages that a rank takes part in, innermost first."""
    stages: list[Stage] = []

    def visit(node: Tree, height: int) -> Owners:
        assert not isinstance(node, int)
        found = len(stages)
        if height:
            pieces = _pieces([visit(child, height - 1) for child in node])
        else:
            pieces = [(Interval(0, length), ranks_of(node))]
        if len(node) > 1:
            owners = assign(node, height, pieces)
        else:
            owners = [(interval.end, owner) for interval, (owner,) in pieces]
        if len(stages) > found or rank in node:
            mine = [piece for piece in pieces if rank in piece[1]]
            stages.append(Stage(node, owners, _teams(mine, owners)))
        return owners

    visit(tree, len(next(positions_in(tree))[1]) - 1)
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


def share_out(pieces: list[Piece], indexes: Sequence[int], grain: int) -> Owners:
    """Cuts each piece evenly among the members of its team that have these indexes."""
    return [
        (end, members[index])
        for part, members in pieces
        for (start, end), index in zip(
            pairwise(cut(part, len(indexes), grain)), indexes, strict=True
        )
        if start < end
    ]


def _member_at(node: Tree, position: Sequence[int]) -> int:
    for index in position:
        assert not isinstance(node, int)
        node = node[index % len(node)]
    assert isinstance(node, int)
    return node


def stages_by_position(tree: tuple[Tree, ...], rank: int, width: int) -> list[Stage]:
    """A rank's block goes to the member in the same position, wrapping round in smaller subtrees.

    Unlike `stages_of`, this need not work out every server's owners of every block.
    """
    paths = [path for _, path in sorted(positions_in(tree))]
    stages: list[Stage] = []
    node: Tree = tree
    for depth, own in enumerate(paths[rank]):
        assert not isinstance(node, int)
        owners = [((n + 1) * width, _member_at(node, path[depth:])) for n, path in enumerate(paths)]
        blocks = defaultdict(list)
        for block, path in enumerate(paths):
            blocks[path[depth + 1 :]].append(block)
        teams: dict[tuple[int, ...], dict[int, list[Interval]]] = {}
        for position, numbers in blocks.items():
            if _member_at(node[own], position) == rank:
                slices = teams.setdefault(tuple(_member_at(child, position) for child in node), {})
                for end, owner in (owners[number] for number in numbers):
                    slices.setdefault(owner, []).append(Interval(end - width, end))
        stages.insert(0, Stage(node, owners, _numbered(teams)))
        node = node[own]
    return stages


def blocks_evenly(groups: tuple[Tree, ...], width: int) -> Assign:
    """For AHC: a server or pod divides the blocks of every other evenly among its own ranks."""
    positions = [path for _, path in sorted(positions_in(groups))]
    sizes = [len(ranks_of(group)) for group in groups]

    def assign(node: tuple[Tree, ...], height: int, _: list[Piece]) -> Owners:
        if height > 0:
            return [((block + 1) * width, block) for block in range(len(positions))]
        members = ranks_of(node)
        shares = {
            size: share_out([(Interval(0, size * width), members)], range(len(members)), 1)
            for size in set(sizes)
        }
        return [
            (run.end + (block - position) * width, owner)
            for block, (group, position) in enumerate(positions)
            for run, owner in runs(
                shares[sizes[group]], Interval(position * width, (position + 1) * width)
            )
        ]

    return assign
