"""Rank tables and topology files. The daemon parses them, but may not be able to open them."""

import gzip
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ranklink._async.steps import Steps, T, pause
from ranklink._base.environment import first_set
from ranklink.errors import Cause, InvalidArgument, Timeout, Unavailable

ROOT_INFO = Path("/etc/hccl_rootinfo.json")
_MAX_FILE_BYTES = 256 << 20
_REREAD_SECONDS = 0.2
# An invalid table may be half written. It counts as wrong once it has not changed for this long.
_SETTLE_SECONDS = 3.0


def read(operation: str, parameter: str, path: object, kind: str = "a rank table") -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgument.of(operation, parameter, path, f"the path of {kind}")
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        expected = f"a file that can be read ({reason})"
        raise InvalidArgument.of(operation, parameter, str(path), expected) from None
    if not 0 < len(data) <= _MAX_FILE_BYTES:
        expected = f"{kind} that is not empty, and at most 256 MiB"
        raise InvalidArgument.of(operation, parameter, str(path), expected)
    # Every rank sends the file, and so many large messages would hold up the daemon.
    return gzip.compress(data, 1, mtime=0) if len(data) > 1 << 20 else data


def read_topology(operation: str) -> bytes:
    """The topology file that goes with a rank table, or empty if this host has none."""
    if named := first_set("RANKLINK_TOPOLOGY_FILE"):
        return read(operation, *named, "a topology file")
    if not os.access(ROOT_INFO, os.R_OK):
        return b""
    try:
        path = json.loads(ROOT_INFO.read_bytes()).get("topo_file_path", "").strip()
    except (OSError, ValueError, AttributeError) as error:
        raise InvalidArgument(
            f"{operation}: {ROOT_INFO} is not valid ({error}); expected a JSON object whose "
            "topo_file_path is text, or RANKLINK_TOPOLOGY_FILE to be set"
        ) from None
    if not (path and Path(path).exists()):
        return b""
    return read(operation, f"topo_file_path in {ROOT_INFO}", path, "a topology file")


def once_complete(
    operation: str, parameter: str, path: object, use: Callable[[bytes], Steps[T]], deadline: float
) -> Steps[T]:
    """Calls `use` with a rank table, and with each new version while the table is initializing."""
    table = read(operation, parameter, path)
    is_awaited = False
    while True:
        invalid = None
        try:
            return (yield from use(table))
        except Unavailable as error:
            if error.cause != Cause.INITIALIZING:
                raise
            is_awaited = True
        except InvalidArgument as error:
            if not is_awaited:
                raise
            invalid = error
        until = min(deadline, time.monotonic() + _SETTLE_SECONDS) if invalid else deadline
        if not (table := (yield from _next_version(path, table, until, deadline))):
            raise invalid or Timeout(
                f"{operation}: the rank table {str(path)!r} is still initializing; check whatever "
                "writes it, or raise RANKLINK_TIMEOUT",
                cause=Cause.INITIALIZING,
            )


def _next_version(path: object, old: bytes, until: float, deadline: float) -> Steps[bytes]:
    """Empty if the file is still `old` at `until`, or is missing or empty until `deadline`."""
    while True:
        yield from pause(min(_REREAD_SECONDS, deadline - time.monotonic()))
        if time.monotonic() >= deadline:
            return b""
        with suppress(InvalidArgument):
            if (table := read("", "", path)) != old:
                return table
            if time.monotonic() >= until:
                return b""
