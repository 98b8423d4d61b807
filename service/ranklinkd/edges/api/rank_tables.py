"""Parses each rank table once, however many ranks bring it, and off the event loop."""

import asyncio
import errno
import gc
import os
import pickle
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field
from hashlib import sha256

from ranklink._linux import memfd_create
from ranklink.errors import Error, Unavailable
from ranklinkd.core.work import Steps
from ranklinkd.edges.network import sockets
from ranklinkd.edges.rpc.calls import Call
from ranklinkd.edges.runtime.semaphores import KeyedSemaphore
from ranklinkd.topology import RankTable, read_table
from ranklinkd.topology.syntax import is_gzip

_MAX_KEPT = 4
# The JSON parser holds the GIL throughout. At this size that is a few milliseconds.
_MAX_IN_PROCESS_BYTES = 256 << 10
_PARSE_SECONDS = 120
_HASHED_PER_STEP = 64 << 10
_NO_FILE = memoryview(b"")
# -P keeps the working directory out of the module path.
_PARSER = (sys.executable, "-P", "-m", "ranklinkd.topology")


@dataclass(eq=False)
class _Parse:
    task: "asyncio.Task[RankTable | Error]" = field(init=False)
    callers: int = 0
    has_begun: bool = False


class RankTables:
    def __init__(self) -> None:
        self._parses: dict[bytes, _Parse] = {}
        self._users = KeyedSemaphore(1)
        self._child = asyncio.Lock()

    async def read(self, call: Call) -> RankTable:
        """Parses the call's files and releases them. Callers with the same files share a parse."""
        digest = await call.run(_digest(*_files(call)))
        if parse := self._parses.pop(digest, None):
            call.drop_files()
        else:
            parse = _Parse()
            parse.task = asyncio.create_task(self._parse(parse, digest, call.user, *_files(call)))
        self._parses[digest] = parse
        parse.callers += 1
        try:
            outcome = await asyncio.shield(parse.task)
        finally:
            call.drop_files()
            parse.callers -= 1
            if not (parse.callers or parse.has_begun):
                parse.task.cancel()
                del self._parses[digest]
        if isinstance(outcome, Error):
            raise outcome.reworded(str(outcome))
        return outcome

    async def _parse(
        self, parse: _Parse, digest: bytes, user: int | None, data: memoryview, topology: memoryview
    ) -> RankTable | Error:
        is_compressed = is_gzip(data) or is_gzip(topology)
        is_small = len(data) + len(topology) <= _MAX_IN_PROCESS_BYTES and not is_compressed
        try:
            # Each user queues one table at a time, so users take turns at the child process.
            async with (
                self._users.enter((user, is_small)),
                nullcontext() if is_small else self._child,
            ):
                parse.has_begun = True
                self._forget_oldest()
                parser = _parse_here if is_small else _parse_in_child
                return await asyncio.to_thread(parser, data, topology)
        except (OSError, subprocess.SubprocessError) as error:
            # The table is not known to be bad, so the next caller tries again.
            self._parses.pop(digest, None)
            if isinstance(error, OSError) and error.errno == errno.EFBIG:
                return sockets.shortage("pass the rank table to its parser", error)
            return Unavailable(
                f"rank table: the daemon's parser did not finish ({error}); "
                "check that the daemon may use ten times the table's size in memory"
            )

    def _forget_oldest(self) -> None:
        begun = [digest for digest, parse in self._parses.items() if parse.has_begun]
        for digest in begun[:-_MAX_KEPT]:
            del self._parses[digest]


def _files(call: Call) -> tuple[memoryview, memoryview]:
    return call.files.get("rank_table", _NO_FILE), call.files.get("topology", _NO_FILE)


def _digest(*files: memoryview) -> Steps[bytes]:
    digests = b""
    for file in files:
        digest = sha256()
        for at in range(0, len(file), _HASHED_PER_STEP):
            digest.update(file[at : at + _HASHED_PER_STEP])
            yield
        digests += digest.digest()
    return digests


def _parse_here(data: memoryview, topology: memoryview) -> RankTable | Error:
    try:
        return read_table(data, topology)
    except Error as error:
        return error.reworded(str(error))


def _parse_in_child(data: memoryview, topology: memoryview) -> RankTable | Error:
    """A child's exit also returns the parser's memory, which is many times the table's size."""
    with os.fdopen(memfd_create("rank-table"), "w+b") as file:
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
