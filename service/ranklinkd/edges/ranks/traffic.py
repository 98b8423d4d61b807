"""Adds up the counters in ranks' pages, so that the totals never fall, whatever a page says."""

import time
from collections.abc import Callable
from typing import NamedTuple

# No rank counts this fast. A larger rise is ignored, since a float total would lose the others'.
_MAX_PER_SECOND = 1 << 42


class Counts(NamedTuple):
    operations: int = 0
    failures: int = 0
    bytes_out: int = 0
    bytes_in: int = 0
    nanoseconds_waited: int = 0


Reader = Callable[[], Counts | None]


class Traffic:
    def __init__(self) -> None:
        self.since = time.monotonic()
        self._total = Counts()
        self._seen: dict[Reader, tuple[Counts, float]] = {}

    def add(self, source: Reader, start: Counts) -> None:
        self._seen[source] = start, time.monotonic()

    def remove(self, source: Reader) -> None:
        """Takes a last reading, which stays in the totals."""
        self._read(source)
        del self._seen[source]

    def total(self) -> Counts:
        for source in self._seen:
            self._read(source)
        return self._total

    def _read(self, source: Reader) -> None:
        (seen, when), now = self._seen[source], time.monotonic()
        counts = Counts(*map(max, seen, source() or seen))
        rises = [new - old for new, old in zip(counts, seen, strict=True)]
        self._seen[source] = counts, now
        if max(rises) <= _MAX_PER_SECOND * (now - when + 1):
            self._total = Counts(*map(sum, zip(self._total, rises, strict=True)))


TRAFFIC = Traffic()
"""The totals of every page that this daemon has been given."""
