"""Asking the daemon one question."""

import time
from contextlib import closing

from google.protobuf.message import Message

from ranklink._async.steps import run
from ranklink._config import options
from ranklink._daemon import connection, run_dirs
from ranklink._daemon.connection import Disconnected, Response
from ranklink.errors import Error, Unavailable

REPORT_SECONDS = 10.0


def no_daemon(run_dir: run_dirs.RunDir) -> str:
    return (
        f"no daemon is running in {run_dir.path}; start ranklinkd, or name its directory "
        "with --run-dir or RANKLINK_RUN_DIR"
    )


def connect(named: str | None) -> connection.Daemon:
    """`named` is the value of --run-dir. Fails at once if no daemon is running."""
    run_dir = run_dirs.find(named)
    if daemon := run(connection.try_connect(run_dir, time.monotonic() + REPORT_SECONDS)):
        return daemon
    raise Unavailable(no_daemon(run_dir))


def ask(named: str | None, request: Message, answer: type[Response]) -> Response:
    with closing(connect(named)) as daemon:
        return call(daemon, request, answer, REPORT_SECONDS)


def ask_about_table(
    file: str, named: str | None, request: Message, answer: type[Response]
) -> Response:
    """Waits for the daemon, or starts the private one, as `init` does. Errors name the file."""
    deadline = time.monotonic() + options.SETUP_TIMEOUT
    try:
        with closing(run(connection.connect(run_dirs.find(named), deadline))) as daemon:
            return call(daemon, request, answer, deadline - time.monotonic())
    except Error as error:
        raise error.reworded(f"{file}: {error}") from None


def call(
    daemon: connection.Daemon, request: Message, answer: type[Response], seconds: float
) -> Response:
    try:
        return run(daemon.call(request, answer, time.monotonic() + seconds))
    except Disconnected:
        raise connection.daemon_down(daemon.run_dir, "stopped before it answered") from None
