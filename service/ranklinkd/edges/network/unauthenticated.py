"""The TCP connections that have yet to show a key or a ticket."""

import asyncio
import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog

from ranklinkd.edges.runtime.rejections import Rejection
from ranklinkd.edges.runtime.runner import Runner

# Whatever the setting says, these connections get at most a quarter of the descriptors.
_DESCRIPTOR_DIVISOR = 4

_log = structlog.get_logger()


class Unauthenticated:
    """At the limit, the oldest connection of the busiest host is closed.

    Refusing the newest would let silent strangers lock out real peers, who need only milliseconds.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._waiting: dict[str, dict[asyncio.Timeout, None]] = {}
        self._size = 0

    @asynccontextmanager
    async def wait(self, origin: str) -> AsyncIterator[None]:
        """Times the block. Logs and raises TimeoutError if the connection is slow or evicted."""
        limits = self._runner.node.limits
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if self._size >= min(limits.max_unauthenticated, files // _DESCRIPTOR_DIVISOR):
            self._evict()
        try:
            async with asyncio.timeout(limits.handshake_timeout) as timeout:
                self._waiting.setdefault(origin, {})[timeout] = None
                self._size += 1
                try:
                    yield
                finally:
                    was_waiting = self._remove(origin, timeout)
        except TimeoutError:
            if was_waiting:
                self.reject(origin, Rejection.SILENT, "it was silent for all of handshake_timeout")
            else:
                self.reject(origin, Rejection.LIMIT, "max_unauthenticated connections are waiting")
            raise

    def reject(self, origin: str, kind: Rejection, reason: str) -> None:
        self._runner.rejected[kind] += 1
        _log.warning(f"rejected a connection ({kind})", origin=origin, reason=reason)

    def _evict(self) -> None:
        origin = max(self._waiting, key=lambda host: len(self._waiting[host]))
        timeout = next(iter(self._waiting[origin]))
        self._remove(origin, timeout)
        if not timeout.expired():
            timeout.reschedule(0)

    def _remove(self, origin: str, timeout: asyncio.Timeout) -> bool:
        if timeout not in self._waiting.get(origin, ()):
            return False
        del self._waiting[origin][timeout]
        self._size -= 1
        if not self._waiting[origin]:
            del self._waiting[origin]
        return True
