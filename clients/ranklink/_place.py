"""Finding the daemon, and starting a private one for a user who has no other."""

import fcntl
import os
import stat
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ranklink._options import PathLike
from ranklink._steps import Steps, readable
from ranklink.errors import InvalidArgument, PermissionDenied

SYSTEM_RUN_DIR = Path("/run/ranklink")

# Long enough to span the gap between one job and the next in a script.
_PRIVATE_IDLE_SECONDS = 30
_LONGEST_SOCKET_PATH = 107


@dataclass(frozen=True)
class Place:
    directory: Path
    is_private: bool = False

    @property
    def api(self) -> Path:
        return self.directory / "api.sock"

    @property
    def attach(self) -> Path:
        return self.directory / "attach.sock"


def find(run_dir: PathLike | None) -> Place:
    if named := run_dir or os.environ.get("RANKLINK_RUN_DIR", "").strip():
        if not isinstance(named, str | os.PathLike):
            raise InvalidArgument.of("init", "run_dir", named, "a path")
        place = Place(Path(named).absolute())
    elif SYSTEM_RUN_DIR.is_dir():
        place = Place(SYSTEM_RUN_DIR)
    elif runtime := os.environ.get("XDG_RUNTIME_DIR"):
        place = Place(Path(runtime, "ranklink").absolute(), is_private=True)
    else:
        # Not TMPDIR, which schedulers set for each task: a job's ranks must agree.
        place = Place(Path(f"/tmp/ranklink-{os.geteuid()}"), is_private=True)
    if len(bytes(place.attach)) > _LONGEST_SOCKET_PATH:
        expected = (
            "a path short enough to hold a Unix socket; set RANKLINK_RUN_DIR to a shorter one"
        )
        raise InvalidArgument.of("init", "the run directory", str(place.directory), expected)
    if place.is_private and os.path.lexists(place.directory):
        _check_private(place.directory)
    return place


def _check_private(directory: Path) -> None:
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionDenied(
            f"{directory} is not a directory that only this user can write to, so a daemon there "
            "cannot be trusted; remove it, or set XDG_RUNTIME_DIR to a directory of your own"
        )


def start_private(place: Place, is_running: Callable[[], bool], deadline: float) -> Steps[str]:
    """Returns what went wrong, if anything. Does nothing while another process is at it."""
    try:
        place.directory.mkdir(mode=0o700, exist_ok=True)
        _check_private(place.directory)
        lock = os.open(place.directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        return f"{place.directory}: {error.strerror}"
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return ""
        return "" if is_running() else (yield from _spawn(place, deadline))
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)
        os.close(lock)


def _spawn(place: Place, deadline: float) -> Steps[str]:
    command = [sys.executable, "-P", "-m", "ranklinkd", "--detach", "--listen=127.0.0.1:0"]
    command += [f"--run-dir={place.directory}", f"--idle-exit={_PRIVATE_IDLE_SECONDS}"]
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env={name: v for name, v in os.environ.items() if not name.startswith("RANKLINKD_")},
        start_new_session=True,
    ) as starter:
        assert starter.stderr is not None
        said = b""
        try:
            # The daemon lets go of the pipe once it is ready.
            while (yield from readable(starter.stderr.fileno(), deadline)):
                if not (part := os.read(starter.stderr.fileno(), 4096)):
                    return said.decode(errors="replace").strip() if starter.wait() else ""
                said += part
            return ""
        finally:
            starter.kill()
