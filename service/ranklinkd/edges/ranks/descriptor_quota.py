"""Keeps one user from using up the daemon's descriptors."""

import asyncio
import os
import resource
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import structlog

from ranklinkd.edges.host import borrowed
from ranklinkd.edges.ranks.session import credentials
from ranklinkd.edges.runtime.rejections import Rejection
from ranklinkd.edges.runtime.runner import Runner

SETTING = "max_descriptors_per_user"
# An attached process costs its socket, a pidfd, its page and a gRPC connection.
PER_SESSION = 4

_SWEEP_SECONDS = 0.5

_log = structlog.get_logger()


def share(runner: Runner) -> int:
    """The setting, or half of the limit on open files if that is less."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(runner.node.limits.max_descriptors_per_user, files // 2)


async def sweep_api(runner: Runner, api: Path) -> None:
    """Hangs up on a user's surplus connections to api.sock, which gRPC accepts whatever the uid."""
    swept: list[int] = []
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        most, numbers = max(share(runner) // PER_SESSION, 1), borrowed.open_numbers()
        if len(numbers) > most and numbers != swept:
            _hang_up_surplus(runner, borrowed.sockets(numbers), str(api), most)
        swept = numbers


def _hang_up_surplus(runner: Runner, found: Iterator[socket.socket], api: str, most: int) -> None:
    counts: Counter[int] = Counter()
    for connection in found:
        with suppress(OSError):
            if connection.getsockname() == api and connection.getpeername() is not None:
                pid, uid = credentials(connection)
                if pid == os.getpid():
                    continue
                counts[uid] += 1
                if counts[uid] > most:
                    connection.shutdown(socket.SHUT_RDWR)
    for uid, count in counts.items():
        if count > most:
            runner.rejected[Rejection.LIMIT] += count - most
            _log.warning("closed gRPC connections", uid=uid, count=count - most, past=SETTING)
