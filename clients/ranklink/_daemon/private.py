"""Starting a private daemon, for a user who has no other.

It outlives the rank that starts it and serves the user's other jobs, so it takes as little as it
can from that rank.
"""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

from ranklink._async.steps import Steps, readable
from ranklink._daemon import run_dirs
from ranklink._daemon.run_dirs import RunDir

# Long enough to span the gap between one job and the next in a script.
_IDLE_SECONDS = 30
# What the interpreter needs to start, and to keep its bytecode where the user wants it.
_INHERITED = (
    "HOME",
    "LD_LIBRARY_PATH",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONHOME",
    "PYTHONPYCACHEPREFIX",
    "PYTHONUSERBASE",
)
# PYTHONPATH is for the daemon's children. Set any earlier, it would run the job's sitecustomize.
# The affinity is reset because launchers pin a rank to a core, on which the rank may spin.
_BOOTSTRAP = """\
import contextlib, os, runpy, sys
os.environ["PYTHONPATH"] = os.environ.pop("RANKLINK_MODULES")
sys.path[:] = os.environ["PYTHONPATH"].split(os.pathsep)
with contextlib.suppress(OSError): os.sched_setaffinity(0, range(os.cpu_count()))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def start(run_dir: RunDir, deadline: float) -> Steps[str]:
    """Returns what went wrong, if anything. Does nothing while another process is starting it."""
    try:
        run_dir.path.mkdir(mode=0o700, exist_ok=True)
        if obstacle := run_dirs.obstacle(run_dir):
            return f"{run_dir.path}: {obstacle}"
        lock = os.open(run_dir.path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        return f"{run_dir.path}: {error.strerror}"
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            return "" if run_dirs.is_served(run_dir) else (yield from _spawn(run_dir, deadline))
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)
    except BlockingIOError:
        return ""
    except OSError as error:
        return f"{error}; start ranklinkd yourself, and name its directory in RANKLINK_RUN_DIR"
    finally:
        os.close(lock)


def _module_path() -> list[str]:
    """This process's `sys.path`, which Bazel and pex fill in at run time.

    The program's own directories go last, where a file such as structlog.py hides nothing.
    """
    script = getattr(sys.modules["__main__"], "__file__", None) or "."
    here = os.path.realpath("/proc/self/cwd")
    own = {Path(here), Path(here, script).resolve().parent}
    entries = [Path(here, entry) for entry in sys.path]
    return [str(entry) for entry in sorted(entries, key=lambda entry: entry.resolve() in own)]


def _spawn(run_dir: RunDir, deadline: float) -> Steps[str]:
    command = [sys.executable or "python3", "-P", "-X", "utf8", "-c", _BOOTSTRAP, "ranklinkd"]
    command += ["--detach", "--listen=127.0.0.1:0"]
    command += [f"--run-dir={run_dir.path}", f"--idle-exit={_IDLE_SECONDS}"]
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=environment | {"RANKLINK_MODULES": os.pathsep.join(_module_path())},
        start_new_session=True,
        umask=0o077,
    ) as starter:
        assert starter.stderr is not None
        said = b""
        try:
            # The daemon closes the pipe once it is ready.
            while (yield from readable(starter.stderr.fileno(), deadline)):
                if not (part := os.read(starter.stderr.fileno(), 4096)):
                    # The exit status is no guide: a process that ignores SIGCHLD never gets it.
                    starter.wait()
                    last = said.decode(errors="replace").strip().rpartition("\n")[2]
                    return "" if run_dirs.is_served(run_dir) else last or "it ended without a word"
                said += part
            return ""
        finally:
            starter.kill()
