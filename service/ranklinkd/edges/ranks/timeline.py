"""Reads the timeline in a rank's page, while the rank writes it. docs/wire.md has the layout."""

import os
import struct
import time

from ranklink.spans import ENTRY
from ranklinkd.core.records.timelines import Cursor, Reading
from ranklinkd.edges.host import processes

_VERSIONS = 1, 1
_HEADER = struct.Struct("<IIQ8xQQ8xQ")
_WORD = struct.Struct("<Q")
_READINGS_AT, _COUNT_AT, _ENTRIES_AT = 8192, 8200, 8256
_LENGTH = 4096


def read(file: int, rank: int, pid: int, cursor: Cursor | None) -> Reading | None:
    """None if the page has no timeline. With no cursor, it gives no spans."""
    try:
        *versions, operations, out, in_, waited = _HEADER.unpack(os.pread(file, _HEADER.size, 0))
        if tuple(versions) != _VERSIONS:
            return None
        last, spans = _count(file), b""
        # Any new value has the rank time its operations for a while.
        os.pwrite(file, _WORD.pack(time.monotonic_ns()), _READINGS_AT)
        if cursor and cursor.limit and cursor.number < last:
            last, spans = _entries(file, cursor, last)
    except (OSError, struct.error):
        return None
    host = processes.seconds_queued(pid), processes.clock_offset(pid)
    return Reading(rank, pid, operations, out, in_, waited / 1e9, *host, last, spans)


def _count(file: int) -> int:
    count: int = _WORD.unpack(os.pread(file, _WORD.size, _COUNT_AT))[0]
    return count


def _entries(file: int, cursor: Cursor, count: int) -> tuple[int, bytes]:
    """The number of the last entry that is read or lost, and those that are read."""
    first = max(cursor.number, count - _LENGTH) + 1
    wanted, index = min(count + 1 - first, cursor.limit), first % _LENGTH
    before_wrap = min(wanted, _LENGTH - index)
    data = os.pread(file, before_wrap * ENTRY.size, _ENTRIES_AT + index * ENTRY.size)
    data += os.pread(file, (wanted - before_wrap) * ENTRY.size, _ENTRIES_AT)
    if len(data) < wanted * ENTRY.size:
        return count, b""
    numbers = memoryview(data).cast("Q")[:: ENTRY.size // _WORD.size].tolist()
    # The rank may have come round to the oldest since, and may not have finished the newest.
    start = min(max(_count(file) - _LENGTH + 1 - first, 0), wanted)
    end = next((at for at in range(start, wanted) if numbers[at] != first + at), wanted)
    return first + end - 1, data[start * ENTRY.size : end * ENTRY.size]
