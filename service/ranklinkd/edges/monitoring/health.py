"""Whether this daemon works. Other nodes, and passing shortages, do not affect its health."""

import asyncio
import errno
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import structlog

from ranklinkd.edges.network.sockets import ListenerDied

_CHECK_SECONDS = 0.25
_CONNECT_SECONDS = 1.0
_MAX_FAULTS = 8
_HUNG = "the gRPC server does not answer"
_log = structlog.get_logger()


class Health:
    """A fault lasts until the daemon restarts. A hang of the gRPC server may end."""

    def __init__(
        self, stopped: asyncio.Future[None], warnings: Callable[[], list[str]] = list
    ) -> None:
        self._stopped = stopped
        self.warnings = warnings
        """Returns what is wrong that a restart would not cure.

        Warnings leave the daemon healthy.
        """
        self._faults: list[str] = []
        self._is_started = False
        self._is_hung = False
        self._changed = asyncio.Event()
        stopped.add_done_callback(lambda _: self._signal_change())
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)

    @property
    def is_stopping(self) -> bool:
        return self._stopped.done()

    @property
    def problems(self) -> list[str]:
        """Empty when healthy. Anyone may read these, so they never quote a user's data."""
        return self.faults + ["the daemon is stopping"] * self.is_stopping

    @property
    def faults(self) -> list[str]:
        """The problems other than a stop."""
        return self._faults + [_HUNG] * self._is_hung

    @property
    def unready_reasons(self) -> list[str]:
        """Empty when ready for calls."""
        return self.problems or ["the daemon is starting"] * (not self._is_started)

    @property
    def changed(self) -> asyncio.Event:
        """Set at the next change. Take it before reading the state, so as to miss none."""
        return self._changed

    def start(self) -> None:
        self._is_started = True
        self._signal_change()

    def fail(self, fault: str, error: BaseException | None = None) -> None:
        is_new = fault not in self._faults
        if is_new or error:
            _log.error("unhealthy", reason=fault, fix="restart the daemon", exc_info=error)
        if is_new and len(self._faults) < _MAX_FAULTS:
            self._faults.append(fault)
            self._signal_change()

    def set_hung(self, is_hung: bool) -> None:
        if is_hung != self._is_hung:
            self._is_hung = is_hung
            if is_hung:
                _log.error("unhealthy", reason=_HUNG, fix="restart the daemon")
            else:
                _log.info("the gRPC server answers again")
            self._signal_change()

    def _signal_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _on_loop_error(self, _loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if isinstance(error, ListenerDied):
            self.fail(str(error))
        elif error and "future" not in context:
            self.fail(f"a callback raised {type(error).__name__}", error)
        else:
            # An exception that was never retrieved. The daemon's own tasks report through Tasks.
            _log.warning("the event loop reports", text=context["message"], exc_info=error)

    async def watch_files(self, sockets: Iterable[Path], on_lag: Callable[[float], None]) -> None:
        """Checks that the sockets' files still exist, and measures how late the loop runs."""
        loop = asyncio.get_running_loop()
        inodes = {path: path.stat().st_ino for path in sockets}
        while True:
            due = loop.time() + _CHECK_SECONDS
            await asyncio.sleep(_CHECK_SECONDS)
            on_lag(max(loop.time() - due, 0))
            for path, inode in inodes.items():
                if _is_gone(path, inode):
                    self.fail(f"{path.name} has been removed from the run directory")

    async def watch_grpc_listener(self, path: Path) -> None:
        """gRPC does not report a listener that has died, but the kernel refuses to connect."""
        while True:
            await asyncio.sleep(_CONNECT_SECONDS)
            if not self.is_stopping and _refuses_connections(path):
                self.fail(f"the listener on {path.name} has died")


def _refuses_connections(path: Path) -> bool:
    """A full backlog, or a shortage of descriptors, is no refusal."""
    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    with suppress(OSError), socket.socket(socket.AF_UNIX, kind) as client:
        return client.connect_ex(bytes(path)) == errno.ECONNREFUSED
    return False


def _is_gone(path: Path, inode: int) -> bool:
    try:
        return path.stat().st_ino != inode
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
