"""Reads the page in which a rank shows what it is doing. docs/wire.md gives the layout.

The rank may be writing, frozen half-way or hostile. So the page is copied, never mapped, and
invalid entries are left out.
"""

import fcntl
import math
import os
import struct
import time
import zlib
from contextlib import suppress
from dataclasses import replace

from google.protobuf.message import DecodeError

from ranklink._linux import F_GET_SEALS
from ranklink.errors import Error
from ranklink.spans import OPERATIONS
from ranklink.v1 import diagnosis_pb2
from ranklink.v1.attach_pb2 import PageWaits
from ranklinkd.core.records.activity import Activity, Operation, Progress, Wait
from ranklinkd.core.records.timelines import Cursor, Reading
from ranklinkd.edges.ranks import timeline
from ranklinkd.edges.ranks.traffic import TRAFFIC, Counts

SIZE = 8192

_VERSION = 1
_HEADER = struct.Struct("<I4x5Q")
_COUNTS = struct.Struct("<I4x4Q8xQ")
_HISTORY_AT, _HISTORY_LENGTH = 64, 64
_ENTRY = struct.Struct("<4QiBB2x")
_MOVEMENT_AT, _MOVEMENT = 3072, struct.Struct("<128Q")
_WAITS_AT = 4096
_WAITS_HEADER = struct.Struct("<II")
_OUTCOMES = ("started", "ok", "failed")
_MAX_NAME_LENGTH, _MAX_DETAIL_LENGTH = 32, 600
_MAX_WAITS, _MAX_PEERS = 32, 1024


class Page:
    def __init__(self) -> None:
        self._file: int | None = None

    def take(self, descriptor: int) -> None:
        """Keeps a duplicate of the descriptor if it is a memfd. Reading other files could block."""
        with suppress(OSError):
            fcntl.fcntl(descriptor, F_GET_SEALS)
            copy = os.dup(descriptor)
            self.close()
            self._file = copy
            TRAFFIC.add(self._counts, self._earlier_counts())

    def _earlier_counts(self) -> Counts:
        """What the rank had counted before this daemon started, which the totals leave out."""
        activity, uptime = self.read(), time.monotonic() - TRAFFIC.since
        if activity is None or any(
            o.number == 1 and o.seconds_ago < uptime for o in activity.history
        ):
            return Counts()
        return self._counts() or Counts()

    def _counts(self) -> Counts | None:
        with suppress(OSError, struct.error):
            if self._file is not None:
                version, *counts = _COUNTS.unpack(os.pread(self._file, _COUNTS.size, 0))
                return Counts(*counts) if version == _VERSION else None
        return None

    def read(self) -> Activity | None:
        return parse(self._copy(), time.monotonic())

    def progress(self) -> Progress | None:
        return progress(self._copy(), time.monotonic())

    def read_timeline(self, rank: int, pid: int, cursor: Cursor | None) -> Reading | None:
        return None if self._file is None else timeline.read(self._file, rank, pid, cursor)

    def goodbye(self) -> Error | None:
        data = self._copy()
        listed = _page_waits(data) if len(data) == SIZE else PageWaits()
        return Error.from_fault(listed.goodbye) if listed.HasField("goodbye") else None

    def _copy(self) -> bytes:
        with suppress(OSError):
            if self._file is not None:
                return os.pread(self._file, SIZE, 0)
        return b""

    def close(self) -> None:
        if self._file is not None:
            TRAFFIC.remove(self._counts)
            os.close(self._file)
            self._file = None


def parse(data: bytes, now: float) -> Activity | None:
    if len(data) < SIZE:
        return None
    version, operations, failures, bytes_out, bytes_in, collectives = _HEADER.unpack_from(data)
    if version != _VERSION:
        return None
    listed, moved = _page_waits(data), _MOVEMENT.unpack_from(data, _MOVEMENT_AT)
    waits, history = _waits(listed, moved, operations, now), _history(data, operations, now)
    silent = tuple(listed.silent_peers[:_MAX_PEERS])
    running = tuple(map(sanitize, listed.running[:_MAX_WAITS]))
    counts = operations, failures, bytes_out, bytes_in, collectives
    quiet = _seconds(now - max(moved) / 1e9)
    return Activity(*counts, waits, history, silent, running, quiet)


def progress(data: bytes, now: float) -> Progress | None:
    if len(data) < SIZE:
        return None
    version, operations, *_ = _HEADER.unpack_from(data)
    if version != _VERSION:
        return None
    at = _HISTORY_AT + operations % _HISTORY_LENGTH * _ENTRY.size
    _, started, *_, outcome = _ENTRY.unpack_from(data, at)
    moved_at = max(started, *_MOVEMENT.unpack_from(data, _MOVEMENT_AT)) / 1e9
    listed = _page_waits(data)
    is_waiting = False
    has_failed = outcome == _OUTCOMES.index("failed") or listed.HasField("goodbye")
    for entry in listed.waits[:_MAX_WAITS]:
        if entry.lapsed_at:
            has_failed |= entry.operations == operations
        else:
            is_waiting, moved_at = True, max(moved_at, entry.since)
    return Progress(_seconds(now - moved_at), is_waiting, has_failed)


def _history(data: bytes, operations: int, now: float) -> tuple[Operation, ...]:
    history = []
    for expected in range(max(operations - _HISTORY_LENGTH, 0) + 1, operations + 1):
        at = _HISTORY_AT + expected % _HISTORY_LENGTH * _ENTRY.size
        number, nanoseconds, tag, nbytes, peer, kind, outcome = _ENTRY.unpack_from(data, at)
        if number == expected and kind < len(OPERATIONS) and outcome < len(_OUTCOMES):
            ago = _seconds(now - nanoseconds / 1e9)
            name, result = OPERATIONS[kind], _OUTCOMES[outcome]
            history.append(Operation(number, name, max(peer, -1), tag, nbytes, result, ago))
    return tuple(history)


def _page_waits(data: bytes) -> PageWaits:
    length, checksum = _WAITS_HEADER.unpack_from(data, _WAITS_AT)
    body = data[_WAITS_AT + _WAITS_HEADER.size :][:length]
    try:
        return PageWaits.FromString(body if zlib.crc32(body) == checksum else b"")
    except DecodeError:
        return PageWaits()


def _waits(
    listed: PageWaits, moved: tuple[int, ...], operations: int, now: float
) -> tuple[Wait, ...]:
    """`moved` has the time of the last byte to or from each peer, at peer % len(moved)."""
    waits = []
    for entry in listed.waits[:_MAX_WAITS]:
        if not entry.lapsed_at or entry.operations == operations:
            entry.wait.seconds = (entry.lapsed_at or now) - entry.since
            wait = sanitize(
                entry.wait, _seconds(now - entry.lapsed_at) if entry.lapsed_at else None
            )
            last_byte = max([moved[peer % len(moved)] for peer in wait.peers] or moved) / 1e9
            waits.append(replace(wait, stalled=_seconds(now - max(entry.since, last_byte))))
    return tuple(waits)


def sanitize(wait: diagnosis_pb2.Wait, lapsed: float | None = None) -> Wait:
    """Truncates the fields of a wait that a rank reports, and strips control characters."""
    return Wait(
        operation=_one_line(wait.operation, _MAX_NAME_LENGTH),
        peers=tuple(wait.peers[:_MAX_PEERS]),
        detail=_one_line(wait.detail, _MAX_DETAIL_LENGTH),
        collective=wait.collective,
        one_sided=wait.one_sided,
        seconds=_seconds(wait.seconds),
        lapsed=lapsed,
    )


def _one_line(text: str, limit: int) -> str:
    return "".join(filter(str.isprintable, text[:limit]))


def _seconds(seconds: float) -> float:
    return max(seconds, 0.0) if math.isfinite(seconds) else 0.0
