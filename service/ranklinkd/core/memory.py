"""The regions that one end of a channel publishes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ranklink.errors import InvalidArgument
from ranklinkd.core import limits
from ranklinkd.core.values import Region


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

    def snapshot(self) -> tuple[Region, ...]:
        return tuple(self.regions.values())

    def update(self, add: Iterable[Region], remove: Iterable[str] = ()) -> Change:
        """Removes, then adds, and returns what really changed. Only that raises the version."""
        if not add and not remove:
            return _NO_CHANGE
        wanted = {region.name: region for region in add}
        change = Change(
            tuple(n for n in dict.fromkeys(remove) if n in self.regions and n not in wanted),
            tuple(r for r in wanted.values() if self.regions.get(r.name) != r),
        )
        for name in change.remove:
            del self.regions[name]
        self.regions.update((region.name, region) for region in change.add)
        self.version += bool(change)
        return change

    def growth(self, add: Iterable[Region], remove: Iterable[str] = ()) -> int:
        """How many more regions that update would leave."""
        added = {region.name for region in add}
        held = self.regions.__contains__
        return len(added) - sum(map(held, added)) - sum(map(held, set(remove) - added))

    def follow(self, version: int, add: Iterable[Region], remove: Iterable[str]) -> Change:
        """Applies the owner's change to a copy."""
        change = self.update(add, remove)
        self.version = version
        return change


def check_regions(operation: str, regions: Sequence[Region], held: Published | None) -> None:
    seen: dict[str, Region] = {}
    for region in regions:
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
    total = len(held.regions) + held.growth(regions) if held else len(seen)
    if total > limits.REGIONS_PER_END:
        raise InvalidArgument.of(
            operation, "the number of regions", total, f"at most {limits.REGIONS_PER_END}"
        )
