"""Writes the rank's page, which shows the daemon which calls are waiting and for whom."""

import struct
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from ranklink import _native
from ranklink.v1.attach_pb2 import PageWait, PageWaits
from ranklink.v1.diagnosis_pb2 import Wait
from ranklink.v1.types_pb2 import Fault

_HEADER = struct.Struct("<II")
_ROOM = 4096 - _HEADER.size
_MAX_WAITS = 32
MAX_PEERS = 128
"""In a `Wait`, or in any other list of ranks on the page."""


def shown_peers(peers: Iterable[int]) -> list[int]:
    return sorted(set(peers))[:MAX_PEERS]


class Page:
    def __init__(self, recorder: _native.Recorder) -> None:
        self.recorder = recorder
        # A signal handler may call the library while the thread that it interrupts is in here.
        self._lock = threading.RLock()
        self._waiting: dict[int, PageWait] = {}
        self._lapsed: list[PageWait] = []
        self._silent: list[int] = []
        self._disconnected: list[int] = []
        self._running: dict[int, Wait] = {}
        self._goodbye: Fault | None = None

    def show_silent(self, peers: list[int]) -> None:
        with self._lock:
            if peers != self._silent:
                self._silent = peers
                self._write()

    def show_disconnected(self, peers: list[int]) -> None:
        with self._lock:
            self._disconnected = peers
            self._write()

    def show_running(self, group: int, collective: Wait | None) -> None:
        with self._lock:
            if self._running.get(group) != collective:
                self._running.pop(group, None)
                if collective:
                    self._running[group] = collective
                self._write()

    def show_goodbye(self, goodbye: Fault) -> None:
        with self._lock:
            self._goodbye = goodbye
            self._write()

    @contextmanager
    def recording(self, kind: _native.OperationKind, peers: list[int]) -> Iterator[None]:
        """Adds a call to the page's history. Transfers and collectives add themselves."""
        number, succeeded = self.recorder.begin(kind, peers[0] if len(peers) == 1 else -1, 0), False
        try:
            yield
            succeeded = True
        finally:
            self.recorder.end(number, succeeded)

    @contextmanager
    def showing(self, wait: Wait, since: float, deadline: float) -> Iterator[None]:
        """A wait that times out stays on the page, as lapsed, until the rank's next operation."""
        entry = PageWait(wait=wait, since=since)
        try:
            with self._lock:
                self._waiting[id(entry)] = entry
                self._write()
            yield
        finally:
            with self._lock:
                self._waiting.pop(id(entry), None)
                if (now := time.monotonic()) >= deadline:
                    entry.lapsed_at, entry.operations = now, self.recorder.operations
                    self._lapsed = [entry]
                else:
                    self._lapsed = [each for each in self._lapsed if each.lapsed_at > since]
                self._write()

    def forget_lapsed(self) -> None:
        if self._lapsed:
            with self._lock:
                self._lapsed = []
                self._write()

    def _write(self) -> None:
        waits = [*islice(self._waiting.values(), _MAX_WAITS), *self._lapsed]
        shown = PageWaits(
            waits=waits,
            silent_peers=shown_peers({*self._silent, *self._disconnected}),
            goodbye=self._goodbye,
        )
        shown.running.extend(islice(self._running.values(), _MAX_WAITS))
        while shown.ByteSize() > _ROOM:
            del (shown.running or shown.waits)[-1]
        body = shown.SerializeToString()
        self.recorder.show_waits(_HEADER.pack(len(body), zlib.crc32(body)) + body)
