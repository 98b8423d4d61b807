"""Tells systemd how the daemon is, as sd_notify(3) describes. Without systemd it does nothing."""

import asyncio
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from ranklinkd.edges.monitoring.health import Health

# systemd advises two. With four, a busy loop can miss one.
_FEEDS_PER_TIMEOUT = 4
_RETRY_PAUSE = 0.05
_log = structlog.get_logger()


class Systemd:
    def __init__(self, health: Health) -> None:
        self._health = health
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        # Made now, so that a shortage of descriptors cannot starve the watchdog.
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        self._socket = socket.socket(socket.AF_UNIX, kind) if address else None
        self._unsent: list[str] = []
        self._retry: asyncio.TimerHandle | None = None
        self._status = ""

    def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        if self._socket:
            self._socket.close()

    def ready(self, status: str) -> None:
        self._status = status
        self._notify("READY=1", self._status_line())

    def stopping(self) -> None:
        self._notify("STOPPING=1", "STATUS=stopping")

    @contextmanager
    def reloading(self) -> Iterator[None]:
        self._notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            yield
        finally:
            self._notify("READY=1", self._status_line())

    async def report_faults(self) -> None:
        while True:
            await self._health.changed.wait()
            if self._status and not self._health.is_stopping:
                self._notify(self._status_line())

    async def feed_watchdog(self) -> None:
        """Stops feeding while the daemon is unhealthy, so that systemd restarts it."""
        while timeout := watchdog_seconds():
            if not self._health.problems:
                self._notify("WATCHDOG=1")
            await asyncio.sleep(timeout / _FEEDS_PER_TIMEOUT)

    def _status_line(self) -> str:
        problems = self._health.problems
        status = f"unhealthy: {'; '.join(problems)}" if problems else self._status
        return f"STATUS={' '.join(status.split())}"

    def _notify(self, *assignments: str) -> None:
        message = "\n".join(assignments)
        if self._socket and message not in self._unsent[-1:]:
            self._unsent.append(message)
            self._send(self._socket)

    def _send(self, sender: socket.socket) -> None:
        if self._retry:
            self._retry.cancel()
        while self._unsent:
            try:
                sender.sendto(self._unsent[0].encode(errors="replace"), self._address)
            except BlockingIOError:
                # systemd's queue can fill at boot, and a lost READY=1 would fail the start.
                loop = asyncio.get_running_loop()
                self._retry = loop.call_later(_RETRY_PAUSE, self._send, sender)
                return
            except OSError as error:
                _log.warning("cannot notify systemd", socket=self._address, reason=str(error))
            del self._unsent[0]


def watchdog_seconds() -> float:
    """The watchdog's time-out, or 0 if systemd does not watch this process."""
    microseconds, pid = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    is_ours = microseconds.isdecimal() and os.environ.get("WATCHDOG_PID", pid) == pid
    return float(microseconds) / 1e6 if is_ours else 0
