"""Keeps one user from using up the daemon's descriptors."""

import asyncio
import resource
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import structlog

from ranklinkd.edges.driver import Driver
from ranklinkd.edges.policy import Rejection
from ranklinkd.edges.session import credentials

SETTING = "max_descriptors_per_user"
# An attached process costs its socket, a pidfd, its page and a gRPC connection.
PER_SESSION = 4

_SWEEP_SECONDS = 0.5
_OPEN_FILES = Path("/proc/self/fd")

_log = structlog.get_logger()


def share(driver: Driver) -> int:
    """The setting, or half of the limit on open files if that is less."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(driver.node.limits.max_descriptors_per_user, files // 2)


async def sweep_api(driver: Driver, api: Path) -> None:
    """Hangs up on a user's surplus connections to api.sock.

    gRPC accepts them itself and shows no uid, so they are found among the open descriptors.
    """
    swept: list[int] = []
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        most, numbers = max(share(driver) // PER_SESSION, 1), _open_numbers()
        if len(numbers) > most and numbers != swept:
            _hang_up_surplus(driver, _sockets(numbers), str(api), most)
        swept = numbers


def _open_numbers() -> list[int]:
    try:
        return sorted(int(path.name) for path in _OPEN_FILES.iterdir())
    except OSError:
        # Listing takes a descriptor, so every one is in use.
        return list(range(resource.getrlimit(resource.RLIMIT_NOFILE)[0]))


def _hang_up_surplus(driver: Driver, found: Iterator[socket.socket], api: str, most: int) -> None:
    counts: Counter[int] = Counter()
    for connection in found:
        with suppress(OSError):
            if connection.getsockname() == api and connection.getpeername() is not None:
                _, uid = credentials(connection)
                counts[uid] += 1
                if counts[uid] > most:
                    connection.shutdown(socket.SHUT_RDWR)
    for uid, count in counts.items():
        if count > most:
            driver.rejected[Rejection.LIMIT] += count - most
            _log.warning("closed gRPC connections", uid=uid, count=count - most, past=SETTING)


def _sockets(numbers: list[int]) -> Iterator[socket.socket]:
    """Borrowed, since there may be no descriptor left for a copy."""
    for number in numbers:
        try:
            borrowed = socket.socket(fileno=number)
        except OSError:
            continue
        try:
            yield borrowed
        finally:
            borrowed.detach()
