"""The threads and the lock that a rank runs on, from joining until it leaves."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ranklink import _native
from ranklink._async.background import Background
from ranklink._async.steps import Changes
from ranklink.errors import StaleHandle


class Runtime:
    def __init__(self, rank: int, background: Background) -> None:
        self.worker = _native.Worker(rank)
        self.background = background
        self.lock = threading.RLock()
        """Covers the tables of channels, regions and groups, and every channel end."""
        self.changes = Changes()
        self.is_closed = False
        self.goodbye = b""
        """The fault that this rank's channels were closed with when it left."""

    def check(self, operation: str) -> None:
        """Raises StaleHandle after the rank has left, and in a forked child."""
        self.worker.check()
        if self.is_closed:
            raise StaleHandle(f"{operation}: the group is closed")

    def close(self, goodbye: bytes) -> None:
        self.is_closed, self.goodbye = True, goodbye

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Holds the lock, and afterwards has the waiting calls check their conditions again."""
        with self.lock:
            yield
        self.changes.announce()
