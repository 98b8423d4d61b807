"""Asking the daemon one question."""

import time
from contextlib import closing

from google.protobuf.message import Message

from ranklink import _daemon, _options, _place
from ranklink._daemon import Disconnected, Response
from ranklink._steps import run
from ranklink.errors import Unavailable

REPORT_SECONDS = 10.0


def connect(run_dir: str | None) -> _daemon.Daemon:
    """Fails at once if no daemon is running."""
    place = _place.find(run_dir)
    daemon = run(_daemon.try_connect(place, time.monotonic() + REPORT_SECONDS))
    if daemon is None:
        raise Unavailable(
            f"no daemon is running in {place.directory}; start ranklinkd, or name its directory "
            "with --run-dir or RANKLINK_RUN_DIR"
        )
    return daemon


def ask(run_dir: str | None, request: Message, answer: type[Response]) -> Response:
    return _call(connect(run_dir), request, answer, time.monotonic() + REPORT_SECONDS)


def ask_as_a_rank(run_dir: str | None, request: Message, answer: type[Response]) -> Response:
    """Waits for the daemon, or starts the private one, as init() does."""
    deadline = time.monotonic() + _options.SETUP_TIMEOUT
    return _call(run(_daemon.connect(_place.find(run_dir), deadline)), request, answer, deadline)


def _call(
    daemon: _daemon.Daemon, request: Message, answer: type[Response], deadline: float
) -> Response:
    with closing(daemon):
        return call(daemon, request, answer, deadline - time.monotonic())


def call(
    daemon: _daemon.Daemon, request: Message, answer: type[Response], seconds: float
) -> Response:
    try:
        return run(daemon.call(request, answer, time.monotonic() + seconds))
    except Disconnected:
        raise _daemon.daemon_down(daemon.place, "stopped before it answered") from None
