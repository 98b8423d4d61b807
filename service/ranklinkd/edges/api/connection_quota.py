"""Limits each user's connections to api.sock, by finding them among the process's descriptors.

grpcio accepts connections on its own threads, and offers no supported way to do this:

- Its Python server takes only an address. It cannot be given a listener or an accepted socket
  (the C++ PassiveListener has no binding), and it reports neither a connection nor a peer's uid.
- grpc.max_allowed_incoming_connections is one limit for all users, so one user could use it up.
- A relay, as on the health port, would triple the descriptors that a connection takes, and copy
  every request through the event loop.
"""

import asyncio
import os
import resource
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import structlog

from ranklinkd.edges.ranks import descriptor_quota
from ranklinkd.edges.ranks.session import credentials
from ranklinkd.edges.runtime.rejections import Rejection
from ranklinkd.edges.runtime.runner import Runner

_CHECK_SECONDS = 0.5

_log = structlog.get_logger()


async def enforce(runner: Runner, api: Path) -> None:
    checked: list[int] = []
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        limit = max(descriptor_quota.per_user(runner) // descriptor_quota.PER_SESSION, 1)
        numbers = _open_descriptors()
        if len(numbers) > limit and numbers != checked:
            _close_surplus(runner, _sockets(numbers), str(api), limit)
        checked = numbers


def _open_descriptors() -> list[int]:
    try:
        return sorted(int(path.name) for path in Path("/proc/self/fd").iterdir())
    except OSError:
        # Listing needs a free descriptor, so all of them are in use.
        return list(range(resource.getrlimit(resource.RLIMIT_NOFILE)[0]))


def _sockets(numbers: list[int]) -> Iterator[socket.socket]:
    """Wraps each socket without dup(), since no descriptor may be free."""
    for number in numbers:
        try:
            wrapper = socket.socket(fileno=number)
        except OSError:
            continue
        try:
            yield wrapper
        finally:
            wrapper.detach()


def _close_surplus(runner: Runner, found: Iterator[socket.socket], api: str, limit: int) -> None:
    counts: Counter[int] = Counter()
    for connection in found:
        with suppress(OSError):
            # getpeername raises for the listener.
            if connection.getsockname() == api and connection.getpeername() is not None:
                pid, uid = credentials(connection)
                if pid == os.getpid():
                    continue
                counts[uid] += 1
                if counts[uid] > limit:
                    connection.shutdown(socket.SHUT_RDWR)
    for uid, count in counts.items():
        if (surplus := count - limit) > 0:
            runner.rejected[Rejection.LIMIT] += surplus
            setting = descriptor_quota.SETTING
            _log.warning("closed gRPC connections", uid=uid, count=surplus, past=setting)
