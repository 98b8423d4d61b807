"""Parses each rank table once, however many ranks bring it, and off the event loop."""

import asyncio
import gc
import os
import pickle
import subprocess
import sys
from hashlib import sha256

from ranklink.errors import Error, Unavailable
from ranklinkd.topology import RankTable, read_table
from ranklinkd.topology.syntax import is_gzip

_MOST_KEPT = 4
# The JSON parser holds the GIL throughout. At this size that is a few milliseconds.
_LARGEST_IN_PROCESS = 256 << 10
_PARSE_SECONDS = 120
# -P keeps the working directory out of the module path.
_PARSER = (sys.executable, "-P", "-m", "ranklinkd.topology")


class Tables:
    def __init__(self) -> None:
        self._parsed: dict[bytes, asyncio.Task[RankTable | Error]] = {}
        self._child = asyncio.Lock()

    async def read(self, data: bytes, topology: bytes = b"") -> RankTable:
        digest = await asyncio.to_thread(_digest, data, topology)
        parsed = self._parsed.pop(digest, None)
        if parsed is None:
            parsed = asyncio.create_task(self._parse(digest, data, topology))
        self._parsed[digest] = parsed
        if len(self._parsed) > _MOST_KEPT:
            del self._parsed[next(iter(self._parsed))]
        outcome = await asyncio.shield(parsed)
        if isinstance(outcome, Error):
            raise outcome.reworded(str(outcome))
        return outcome

    async def _parse(self, digest: bytes, data: bytes, topology: bytes) -> RankTable | Error:
        is_packed = is_gzip(data) or is_gzip(topology)
        if len(data) + len(topology) <= _LARGEST_IN_PROCESS and not is_packed:
            return await asyncio.to_thread(_parse_here, data, topology)
        try:
            async with self._child:
                return await asyncio.to_thread(_parse_in_child, data, topology)
        except (OSError, subprocess.SubprocessError) as error:
            # No verdict on the table, so the next caller tries again.
            self._parsed.pop(digest, None)
            return Unavailable(
                f"rank table: the daemon's parser did not finish ({error}); "
                "check that the daemon may use ten times the table's size in memory"
            )


def _digest(data: bytes, topology: bytes) -> bytes:
    return sha256(data).digest() + sha256(topology).digest()


def _parse_here(data: bytes, topology: bytes) -> RankTable | Error:
    try:
        return read_table(data, topology)
    except Error as error:
        return error.reworded(str(error))


def _parse_in_child(data: bytes, topology: bytes) -> RankTable | Error:
    """A child also gives back the parser's memory, which is many times the table's."""
    with os.fdopen(os.memfd_create("rank-table"), "w+b") as file:
        file.writelines((topology, data))
        file.flush()
        command = [*_PARSER, str(len(topology))]
        done = subprocess.run(
            command, stdin=file, capture_output=True, timeout=_PARSE_SECONDS, check=True
        )
    # Collections that free nothing would make this four times as slow.
    gc.disable()
    try:
        outcome: RankTable | Error = pickle.loads(done.stdout)
    finally:
        gc.enable()
    return outcome
