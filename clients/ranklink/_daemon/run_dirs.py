"""Finding the daemon's run directory: the named one, else the system's, else a private one."""

import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from ranklink._base.checks import PathLike
from ranklink._base.environment import variable
from ranklink.errors import InvalidArgument, PermissionDenied, Unavailable

SYSTEM_RUN_DIR = Path("/run/ranklink")

_MAX_SOCKET_PATH_BYTES = 107


class RunDir(NamedTuple):
    path: Path
    is_private: bool = False

    @property
    def api(self) -> Path:
        return self.path / "api.sock"

    @property
    def attach(self) -> Path:
        return self.path / "attach.sock"

    @property
    def start_command(self) -> str:
        """A daemon started by hand in the service's directory would keep the service out."""
        if os.path.realpath(self.path) == str(SYSTEM_RUN_DIR):
            return "systemctl start ranklinkd"
        return f"ranklinkd --run-dir {quote(str(self.path))}"


def find(given: PathLike | None) -> RunDir:
    if named := given or variable("RANKLINK_RUN_DIR"):
        return _named(named)
    if os.path.isdir(SYSTEM_RUN_DIR):  # noqa: PTH112
        return RunDir(SYSTEM_RUN_DIR)
    obstacles = []
    for directory in _private_directories():
        if not (reason := obstacle(run_dir := RunDir(directory, is_private=True))):
            return run_dir
        obstacles.append(f"{directory}: {reason}")
    raise Unavailable(
        f"a private daemon has nowhere to put its sockets ({', '.join(obstacles)}); set "
        "XDG_RUNTIME_DIR to a directory of your own"
    )


def _named(named: object) -> RunDir:
    if not isinstance(named, str | os.PathLike):
        raise InvalidArgument.of("init", "run_dir", named, "a path")
    try:
        run_dir = RunDir(Path(named).absolute())
    except FileNotFoundError:
        expected = "a full path, since the working directory is gone"
        raise InvalidArgument.of("init", "the run directory", str(named), expected) from None
    if len(bytes(run_dir.attach)) > _MAX_SOCKET_PATH_BYTES:
        expected = (
            "a path short enough to hold a Unix socket; set RANKLINK_RUN_DIR to a shorter one"
        )
        raise InvalidArgument.of("init", "the run directory", str(run_dir.path), expected)
    return run_dir


def _private_directories() -> Iterator[Path]:
    runtime = Path(variable("XDG_RUNTIME_DIR"))
    # Under sudo it belongs to another user, who could not use a directory that root made in it.
    if runtime.is_absolute() and _owner(runtime) == os.geteuid():
        yield runtime / "ranklink"
    # TMPDIR is last, since schedulers set it for each task and remove it when that ends.
    for shared in map(Path, ("/tmp", "/dev/shm", "/var/tmp", variable("TMPDIR"))):
        if shared.is_absolute():
            yield shared / f"ranklink-{os.geteuid()}"


def _owner(path: Path) -> int | None:
    try:
        return path.stat().st_uid
    except OSError:
        return None


def obstacle(run_dir: RunDir) -> str:
    """Why a private directory cannot be used, or "" if it can. It need not exist yet."""
    if len(bytes(run_dir.attach)) > _MAX_SOCKET_PATH_BYTES:
        return "too long for a Unix socket"
    try:
        if not os.path.lexists(run_dir.path):
            return _obstacle_to_making(run_dir.path)
        status = run_dir.path.lstat()
    except OSError as error:
        return str(error.strerror)
    # Any user can create a file of that name, which must not stop this user's jobs.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        return "not a directory of this user's"
    if status.st_mode & 0o022:
        raise PermissionDenied(
            f"{run_dir.path} is not a directory that only this user can write to, so a daemon "
            "there cannot be trusted; remove it, or set XDG_RUNTIME_DIR to a directory of your own"
        )
    return "" if _is_writable(run_dir.path) or is_served(run_dir) else "read-only"


def _obstacle_to_making(directory: Path) -> str:
    room = os.statvfs(directory.parent)
    if (room.f_blocks and not room.f_bavail) or (room.f_files and not room.f_favail):
        return "full"
    return "" if _is_writable(directory.parent) else "read-only"


def _is_writable(directory: Path) -> bool:
    return directory.is_dir() and os.access(directory, os.W_OK | os.X_OK, effective_ids=True)


def is_served(run_dir: RunDir) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
        probe.setblocking(False)
        return probe.connect_ex(bytes(run_dir.attach)) == 0
