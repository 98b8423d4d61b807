"""Where a group's ranks are: pods hold servers, and servers hold ranks."""

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any

Tree = int | tuple["Tree", ...]
"""A rank, or the members of a server, of a pod or of the whole group."""


class Layout:
    def __init__(self, positions: Iterable[tuple[Hashable, Hashable]]) -> None:
        """Takes each rank's pod and server. A server is a node."""
        pods: dict[Hashable, dict[Hashable, list[int]]] = {}
        for rank, (pod, server) in enumerate(positions):
            pods.setdefault(pod, {}).setdefault(server, []).append(rank)
        self.pods = tuple(tuple(map(tuple, servers.values())) for servers in pods.values())
        self.servers = tuple(server for pod in self.pods for server in pod)
        self.size = sum(map(len, self.servers))

    @cached_property
    def widths(self) -> tuple[int, int, int]:
        """For each level, the most members that it brings together."""
        return max(map(len, self.servers)), max(map(len, self.pods)), len(self.pods)

    @property
    def top(self) -> int:
        """The outermost level that has more than one member."""
        return max((level for level, width in enumerate(self.widths) if width > 1), default=0)

    def level_between(self, rank: int, peer: int) -> int:
        mine, theirs = self._positions[rank], self._positions[peer]
        return 2 if mine[0] != theirs[0] else int(mine[1] != theirs[1])

    @cached_property
    def _positions(self) -> dict[int, tuple[int, ...]]:
        return {rank: path[:2] for rank, path in positions_in(self.pods)}


def positions_in(tree: Tree) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each rank, with its index at every depth of the tree, the outermost first."""
    if isinstance(tree, int):
        yield tree, ()
        return
    for index, child in enumerate(tree):
        for rank, path in positions_in(child):
            yield rank, (index, *path)


def ranks_of(tree: Tree) -> tuple[int, ...]:
    """All of a tree's ranks are at the same depth."""
    nodes: tuple[Any, ...] = (tree,)
    while not isinstance(nodes[0], int):
        nodes = tuple(chain.from_iterable(nodes))
    return nodes
