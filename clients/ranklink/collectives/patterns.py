"""Who sends which slices to whom, among the `size` members of a team. Slice i belongs to member i.

A pattern has two functions of (size, member), which give that member's turn in each round. In
`reduce_scatter` the receiver reduces what arrives, and member i ends with slice i. In `gather` it
starts with slice i and ends with all. Every member has as many turns, though some may be empty.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from math import isqrt
from typing import NamedTuple

Moves = list[tuple[int, Sequence[int]]]
"""Each is a peer and the slices that go to it, or come from it."""


class Turn(NamedTuple):
    sends: Moves
    receives: Moves
    is_result: bool = False
    """Whether a member that has been idle gets its finished slice, which it must not reduce."""


Turns = Callable[[int, int], list[Turn]]


def _everyone(size: int) -> Sequence[int]:
    return range(size)


class Pattern(NamedTuple):
    reduce_scatter: Turns
    gather: Turns
    owners: Callable[[int], Sequence[int]] = _everyone
    """The members that should get a slice, where there is a choice."""
    scatter: Callable[[int, int, int], list[Turn]] | None = None
    """Also takes the root. A shortcut to the result of `scatter`, where that is too slow."""


def backwards(turns: list[Turn]) -> list[Turn]:
    """A reduce-scatter played backwards is an all-gather, and a scatter is a gather."""
    return [Turn(turn.receives, turn.sends) for turn in reversed(turns)]


def _mirrored(reduce_scatter: Turns) -> Turns:
    return lambda size, member: backwards(reduce_scatter(size, member))


def _ring(size: int, member: int, *, sign: int = 1, lag: int = 1) -> list[Turn]:
    after, before = (member + sign) % size, (member - sign) % size
    slices = [[(member - (lag + k) * sign) % size] for k in range(size)]
    return [Turn([(after, sent)], [(before, received)]) for sent, received in pairwise(slices)]


def _ring_scatter(size: int, member: int, root: int, *, sign: int = 1) -> list[Turn]:
    hops = (member - root) * sign % size
    return [
        Turn(turn.sends if k >= hops else [], turn.receives if 0 < hops <= k + 1 else [])
        for k, turn in enumerate(_ring(size, member, sign=sign))
    ]


def _mesh(size: int, member: int) -> list[Turn]:
    # Each member starts with a different peer, so that they do not all send to one at once.
    others = [(member + k) % size for k in range(1, size)]
    return [Turn([(o, [o]) for o in others], [(o, [member]) for o in reversed(others)])]


def mesh_order(size: int, owner: int) -> list[int]:
    """The members in the order in which `_mesh` reduces their parts of the owner's slice."""
    return [(owner - back) % size for back in range(size)]


def distances(size: int) -> list[int]:
    return [1 << k for k in range((size - 1).bit_length())]


def _spaced(size: int, first: int, distance: int, sign: int) -> list[int]:
    count, stride = (size - 1 + distance) // (2 * distance), sign * 2 * distance
    return [each % size for each in range(first, first + count * stride, stride)]


def _strided(size: int, member: int, *, sign: int) -> list[Turn]:
    return [
        Turn(
            [((member + sign * d) % size, _spaced(size, member + sign * d, d, sign))],
            [((member - sign * d) % size, _spaced(size, member, d, sign))],
        )
        for d in distances(size)
    ]


def _bruck(size: int, member: int) -> list[Turn]:
    def run(last: int, distance: int) -> list[int]:
        return [each % size for each in range(last + 1 - min(distance, size - distance), last + 1)]

    return [
        Turn([((member + d) % size, run(member, d))], [((member - d) % size, run(member - d, d))])
        for d in distances(size)
    ]


def _result_for(member: int) -> Turn:
    return Turn([], [(member - 1, [member])], is_result=True)


def _halving_owners(size: int) -> list[int]:
    """As many as the largest power of two in `size`. The first odd members are left idle."""
    excess = size - (1 << size.bit_length() - 1)
    return [*range(0, 2 * excess, 2), *range(2 * excess, size)]


def _halving(size: int, member: int) -> list[Turn]:
    edges = [*_halving_owners(size), size]
    count = len(edges) - 1
    halves = distances(count)[::-1]
    if member not in edges:
        idle = [Turn([], []) for _ in halves]
        return [Turn([(member - 1, range(size))], []), *idle, _result_for(member)]
    me = edges.index(member)

    def run(number: int, length: int) -> range:
        first = number - number % length
        return range(edges[first], edges[first + length])

    turns = [Turn([(edges[me ^ d], run(me ^ d, d))], [(edges[me ^ d], run(me, d))]) for d in halves]
    if count == size:
        return turns
    extras = run(me, 1)[1:]
    before = Turn([], [(extra, range(size)) for extra in extras])
    return [before, *turns, Turn([(extra, [extra]) for extra in extras], [])]


def grid(size: int) -> list[range]:
    """NHR_V1's rows. The longer ones come first, and have one member more."""
    height = max(d for d in range(1, isqrt(size) + 1) if size % d == 0)
    width, extra = size // height, 0
    if width - height >= 5:
        width = isqrt(size)
        height = width + (size - width * width >= width)
        extra = size - width * height
    edges = [row * width + min(row, extra) for row in range(height + 1)]
    return [range(edges[row], edges[row + 1]) for row in range(height)]


def _grid_owners(size: int) -> list[int]:
    rows = grid(size)
    return [member for row in rows for member in row[: len(rows[-1])]]


def _ring_among(members: Sequence[int], member: int, shares: Sequence[Sequence[int]]) -> list[Turn]:
    def translated(moves: Moves) -> Moves:
        return [(members[peer], shares[share]) for peer, (share,) in moves if shares[share]]

    turns = _ring(len(members), members.index(member))
    return [Turn(translated(turn.sends), translated(turn.receives)) for turn in turns]


def _rows_then_columns(size: int, member: int) -> list[Turn]:
    rows = grid(size)
    width, row = len(rows[-1]), next(row for row in rows if member in row)
    column = row.index(member)

    def cell(row: range, column: int) -> range:
        """The last full column also handles the slice of a row's extra member."""
        return (
            row[column : None if column == width - 1 else column + 1] if column < width else row[:0]
        )

    def padded(turns: list[Turn], length: int) -> list[Turn]:
        return turns + [Turn([], []) for _ in range(length - len(turns))]

    shares = [[s for each in rows for s in cell(each, c)] for c in range(len(row))]
    turns = padded(_ring_among(row, member, shares), len(rows[0]) - 1)
    if column == width:
        return [*turns, *padded([], len(rows) - 1), _result_for(member)]
    turns += _ring_among([r[column] for r in rows], member, [cell(r, column) for r in rows])
    if len(rows[0]) > width:
        turns.append(Turn([(extra, [extra]) for extra in cell(row, column)[1:]], []))
    return turns


RING = Pattern(_ring, partial(_ring, lag=0), scatter=_ring_scatter)
BACKWARD_RING = Pattern(
    partial(_ring, sign=-1), partial(_ring, sign=-1, lag=0), scatter=partial(_ring_scatter, sign=-1)
)
MESH = Pattern(_mesh, _mirrored(_mesh))
HALVING_DOUBLING = Pattern(_halving, _mirrored(_halving), _halving_owners)
NHR = Pattern(partial(_strided, sign=-1), _mirrored(partial(_strided, sign=-1)))
NHR_V1 = Pattern(_rows_then_columns, _mirrored(_rows_then_columns), _grid_owners)
BRUCK = Pattern(partial(_strided, sign=1), _bruck)


def hubs(size: int, member: int, fan: int) -> list[Turn]:
    """A barrier: empty messages go up a tree with `fan` children to a member, and down again."""
    children: Moves = [(each, []) for each in range(size)[member * fan + 1 :][:fan]]
    parent: Moves = [((member - 1) // fan, [])] if member else []
    return [Turn([], children), Turn(parent, parent), Turn(children, [])]


def _upstream(pattern: Pattern, size: int, member: int, root: int) -> dict[int, list[Turn]]:
    """The turns of the members between the root and `member`. All that it gets comes by them."""
    known, holder = {root: pattern.reduce_scatter(size, root)}, root
    for number in range(len(known[root])):
        for peer, offered in known[holder][number].sends:
            if holder != member and member in offered:
                known[peer], holder = pattern.reduce_scatter(size, peer), peer
    return known


def scatter(pattern: Pattern, size: int, member: int, root: int) -> list[Turn]:
    """Each slice follows the route that the root's part of it takes in the reduce-scatter."""
    if pattern.scatter:
        return pattern.scatter(size, member, root)
    known = _upstream(pattern, size, member, root)
    held: dict[int, set[int]] = defaultdict(set, {root: set(range(size))})
    turns = []
    for number in range(len(known[root])):
        turn, arrivals = Turn([], []), []
        for holder in sorted(known):
            slices = held[holder]
            for peer, offered in known[holder][number].sends:
                # A slice that has reached its owner stays there.
                if moved := [each for each in offered if each in slices and each != holder]:
                    slices.difference_update(moved)
                    arrivals.append((peer, moved))
                    if holder == member:
                        turn.sends.append((peer, moved))
                    if peer == member:
                        turn.receives.append((holder, moved))
        for peer, moved in arrivals:
            held[peer].update(moved)
        turns.append(turn)
    return turns
