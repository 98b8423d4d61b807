"""Who can reach the run directory and its sockets, and who could replace them."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from ranklink._daemon.run_dirs import RunDir
from ranklink.cli.doctor.finding import Finding, fault, ok, warning
from ranklink.cli.output import users


def check(run_dir: RunDir) -> Iterator[Finding]:
    directory = run_dir.path
    try:
        status = directory.stat()
        sockets = {path: path.stat() for path in (run_dir.api, run_dir.attach) if path.exists()}
    except FileNotFoundError:
        return  # The daemon makes it, and the daemon's absence is a finding already.
    except OSError as error:
        fix = "make it a directory that this user can enter, with those above it (`chmod a+x`)"
        yield fault("run_dir.unusable", f"{directory}: {error.strerror}", fix)
        return
    yield _directory(run_dir, status)
    for path, found in sockets.items():
        yield _socket(path, found)
    if len(sockets) == 1:
        (lost,) = {run_dir.api, run_dir.attach} - sockets.keys()
        fix = "restart the daemon, and keep clean-up jobs out of its run directory"
        yield fault("socket.missing", f"{lost} is missing", fix)


def _describe(path: Path, status: os.stat_result) -> str:
    return f"{path} (mode {stat.S_IMODE(status.st_mode):04o}, owner {users([status.st_uid])})"


def _chmod(mode: str, path: Path) -> str:
    return f"run `chmod {mode} {quote(str(path))}`"


def _directory(run_dir: RunDir, status: os.stat_result) -> Finding:
    directory = run_dir.path
    what = _describe(directory, status)
    if not stat.S_ISDIR(status.st_mode):
        return fault("run_dir.unusable", f"{what} is not a directory", "remove it, or name another")
    if status.st_mode & (stat.S_IWOTH | stat.S_IWGRP):
        is_anyone = status.st_mode & stat.S_IWOTH
        text = f"{'any user' if is_anyone else 'its group'} can put a false daemon in {what}"
        return (fault if is_anyone else warning)("run_dir.unsafe", text, _chmod("go-w", directory))
    closed = [p for p in (directory, *directory.parents) if not p.stat().st_mode & stat.S_IXOTH]
    if closed and not run_dir.is_private:
        text = f"not every user can enter {_describe(closed[0], closed[0].stat())}"
        fix = f"if the daemon is for everyone, {_chmod('a+x', closed[0])}"
        return warning("run_dir.restricted", text, fix)
    return ok("run_dir.ok", what)


def _socket(path: Path, status: os.stat_result) -> Finding:
    what = _describe(path, status)
    if not stat.S_ISSOCK(status.st_mode):
        return fault("socket.missing", f"{what} is not a socket", "restart the daemon")
    if not os.access(path, os.W_OK, effective_ids=True):
        return fault("socket.denied", f"this user may not open {what}", _chmod("666", path))
    if not status.st_mode & stat.S_IWOTH:
        fix = f"if the daemon is for everyone, {_chmod('666', path)}"
        return warning("socket.restricted", f"not every user may open {what}", fix)
    return ok("socket.ok", what)
