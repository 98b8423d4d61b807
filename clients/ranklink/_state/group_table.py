"""A rank's open groups: the job's own, and its subgroups."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from ranklink import _native
from ranklink.errors import Error


class OpenGroup(Protocol):
    """The part of `_ops.communicator.Communicator` that the layers below it use."""

    name: str
    ranks: Sequence[int]
    native: _native.Group
    handle: object

    def on_gone(self, rank: int, error: Error) -> None: ...

    def on_stuck(self) -> None: ...

    def end(self, own: Error, told: Error) -> None: ...


class GroupTable:
    def __init__(self) -> None:
        self._groups: dict[int, OpenGroup] = {}
        self.get = self._groups.get
        """By the id of the native group."""

    def __iter__(self) -> Iterator[OpenGroup]:
        """Oldest first. It goes through a copy, so it needs no lock."""
        return iter(self._groups.copy().values())

    def add(self, group: OpenGroup) -> None:
        self._groups[group.native.id] = group

    def remove(self, group: OpenGroup) -> None:
        self._groups.pop(group.native.id, None)

    def clear(self) -> None:
        self._groups.clear()
