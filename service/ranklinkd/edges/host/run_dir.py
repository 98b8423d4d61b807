"""The run directory, which one daemon at a time may own."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ranklink.errors import Unavailable


@dataclass(frozen=True)
class RunDir:
    api: Path
    attach: Path

    def remove_sockets(self) -> None:
        for path in (self.api, self.attach):
            path.unlink(missing_ok=True)


@contextmanager
def own(directory: Path) -> Iterator[RunDir]:
    """The lock comes first, because gRPC would silently take over a live daemon's socket."""
    run_dir = RunDir(directory / "api.sock", directory / "attach.sock")
    with ExitStack() as stack:
        try:
            directory.mkdir(mode=0o755, parents=True, exist_ok=True)
            lock = os.open(directory / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, lock)
            _take(lock, directory)
            run_dir.remove_sockets()
        except OSError as error:
            raise Unavailable(
                f"cannot use the run directory {directory}: {error.strerror}; "
                "choose one that this user can write to with --run-dir"
            ) from error
        stack.callback(run_dir.remove_sockets)
        # Anyone who can reach the directory may use the sockets: the daemon tells users apart.
        stack.callback(os.umask, os.umask(0o111))
        yield run_dir


def _take(lock: int, directory: Path) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        owner = os.pread(lock, 16, 0).decode(errors="replace").strip()
        raise Unavailable(
            f"another daemon (pid {owner or 'unknown'}) is running in {directory}; "
            "stop it, or choose another --run-dir"
        ) from None
    os.ftruncate(lock, 0)
    # The pid is only for error messages, so a full disk need not stop the daemon.
    with suppress(OSError):
        os.write(lock, b"%d\n" % os.getpid())
