"""The regions that one end of a channel publishes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ranklink.errors import InvalidArgument
from ranklinkd.core import limits
from ranklinkd.core.records.values import Region
from ranklinkd.core.work import Steps, chunks


class Change(NamedTuple):
    remove: tuple[str, ...]
    add: tuple[Region, ...]

    def __bool__(self) -> bool:
        return bool(self.remove or self.add)


_NO_CHANGE = Change((), ())


@dataclass(slots=True)
class Published:
    regions: dict[str, Region] = field(default_factory=dict)
    version: int = 0
    _snapshot: tuple[Region, ...] = ()

    def snapshot(self) -> tuple[Region, ...]:
        """The regions as a tuple, which reports and messages share until the next change."""
        self._snapshot = self._snapshot or tuple(self.regions.values())
        return self._snapshot

    def update(self, version: int, add: Sequence[Region], remove: Iterable[str] = ()) -> Change:
        """Removes, then adds, and returns what changed. Only a change sets the version."""
        if not add and not remove:
            return _NO_CHANGE
        held, wanted = self.regions, {region.name: region for region in add}
        if wanted and not held:
            self.regions, self.version, self._snapshot = wanted, version, tuple(wanted.values())
            return Change((), self._snapshot)
        change = Change(
            tuple(dict.fromkeys(name for name in remove if name not in wanted and name in held)),
            tuple(r for name, r in wanted.items() if held.get(name) != r),
        )
        if change:
            for name in change.remove:
                del held[name]
            held.update(wanted)
            self.version, self._snapshot = version, ()
        return change

    def follow(self, version: int, add: Sequence[Region], remove: Iterable[str] = ()) -> Change:
        """Applies the peer's change to this end's copy of its regions."""
        self.version = version
        return self.update(version, add, remove)

    def replace(self, version: int, regions: tuple[Region, ...]) -> Change:
        """Makes this end's copy equal to the peer's regions."""
        if regions == self.snapshot():
            return self.follow(version, ())
        return self.follow(version, regions, self.regions)


class Growth:
    """Checks a batch's changes in order, and counts the regions that they would add in all."""

    def __init__(self, operation: str) -> None:
        self.total = 0
        self._operation = operation
        self._ends: dict[object, tuple[dict[str, bool], int]] = {}
        """For each end: whether each name in the batch would be held, and how many are added."""

    def check(
        self, end: object, held: Published | None, add: Sequence[Region], remove: Sequence[str] = ()
    ) -> Steps[None]:
        """Raises InvalidArgument."""
        before = held.regions if held else {}
        holds, growth = self._ends.get(end) or ({}, 0)
        self.total -= growth
        for names in chunks(remove):
            for name in names:
                growth -= holds.get(name, name in before)
                holds[name] = False
            yield
        seen: dict[str, Region] = {}
        for regions in chunks(add):
            for region in regions:
                self._check_region(region, seen)
                growth += not holds.get(region.name, region.name in before)
                holds[region.name] = True
            yield
        self._ends[end] = holds, growth
        self.total += growth
        if (count := len(before) + growth) > limits.REGIONS_PER_END:
            expected = f"at most {limits.REGIONS_PER_END} at one end of a channel"
            raise InvalidArgument.of(self._operation, "the number of regions", count, expected)

    def _check_region(self, region: Region, seen: dict[str, Region]) -> None:
        operation = self._operation
        if not 0 < len(region.name.encode()) <= limits.REGION_NAME_BYTES:
            expected = f"text of 1 to {limits.REGION_NAME_BYTES} bytes"
            raise InvalidArgument.of(operation, "a region's name", region.name, expected)
        if len(region.opaque) > limits.OPAQUE_BYTES:
            raise InvalidArgument.of(
                operation,
                f"the length of opaque in region {region.name!r}",
                len(region.opaque),
                f"at most {limits.OPAQUE_BYTES}",
            )
        if seen.setdefault(region.name, region) != region:
            raise InvalidArgument.of(
                operation, "a region's name", region.name, "each name to mean one region"
            )
