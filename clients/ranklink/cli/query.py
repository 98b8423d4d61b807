"""Asking the daemon one question."""

import time
from contextlib import closing

from google.protobuf.message import Message

from ranklink._async.steps import run
from ranklink._config import options
from ranklink._daemon import connection, run_dirs
from ranklink._daemon.connection import Disconnected, Response
from ranklink.errors import Unavailable

REPORT_SECONDS = 10.0


def connect(named: str | None) -> connection.Daemon:
    """Fails at once if no daemon is running."""
    run_dir = run_dirs.find(named)
    daemon = run(connection.try_connect(run_dir, time.monotonic() + REPORT_SECONDS))
    if daemon is None:
        raise Unavailable(
            f"no daemon is running in {run_dir.path}; start ranklinkd, or name its directory "
            "with --run-dir or RANKLINK_RUN_DIR"
        )
    return daemon


def ask(run_dir: str | None, request: Message, answer: type[Response]) -> Response:
    return _call(connect(run_dir), request, answer, time.monotonic() + REPORT_SECONDS)


def ask_as_a_rank(run_dir: str | None, request: Message, answer: type[Response]) -> Response:
    """Waits for the daemon, or starts the private one, as init() does."""
    deadline = time.monotonic() + options.SETUP_TIMEOUT
    return _call(
        run(connection.connect(run_dirs.find(run_dir), deadline)), request, answer, deadline
    )


def _call(
    daemon: connection.Daemon, request: Message, answer: type[Response], deadline: float
) -> Response:
    with closing(daemon):
        return call(daemon, request, answer, deadline - time.monotonic())


def call(
    daemon: connection.Daemon, request: Message, answer: type[Response], seconds: float
) -> Response:
    try:
        return run(daemon.call(request, answer, time.monotonic() + seconds))
    except Disconnected:
        raise connection.daemon_down(daemon.run_dir, "stopped before it answered") from None
