"""Adds up the counters in ranks' pages, so that the totals never fall, whatever a page says."""

import time
from collections.abc import Callable
from typing import NamedTuple

# No rank counts this fast. A wilder figure would also drown other ranks' in a float's rounding.
_MOST_PER_SECOND = 1 << 42


class Counts(NamedTuple):
    operations: int = 0
    failures: int = 0
    bytes_out: int = 0
    bytes_in: int = 0


Source = Callable[[], Counts | None]


class Traffic:
    def __init__(self) -> None:
        self.since = time.monotonic()
        self._total = Counts()
        self._seen: dict[Source, tuple[Counts, float]] = {}

    def follow(self, source: Source, start: Counts) -> None:
        self._seen[source] = start, time.monotonic()

    def drop(self, source: Source) -> None:
        """Takes a last reading, which stays in the totals."""
        self._read(source)
        del self._seen[source]

    def total(self) -> Counts:
        for source in self._seen:
            self._read(source)
        return self._total

    def _read(self, source: Source) -> None:
        (seen, when), now = self._seen[source], time.monotonic()
        counts = Counts(*map(max, seen, source() or seen))
        rises = [new - old for new, old in zip(counts, seen, strict=True)]
        self._seen[source] = counts, now
        if max(rises) <= _MOST_PER_SECOND * (now - when + 1):
            self._total = Counts(*map(sum, zip(self._total, rises, strict=True)))


TRAFFIC = Traffic()
"""Of every page that this process has been shown."""
