"""The log: its format, a limit on the rate of each event, and a writer that blocks no caller."""

import logging
import os
import queue
import re
import select
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import structlog
from structlog.typing import EventDict

from ranklinkd.settings import Settings

BURST = 20
"""At most this many lines of one event and level are written in each period."""
PERIOD = 10.0

_STDERR = 2
_MAX_QUEUED = 1024
_FLUSH_SECONDS = 1.0
_PRIORITIES = {"critical": 2, "error": 3, "warning": 4, "info": 6, "debug": 7}
# Tokens and leases look like this, and an exception may quote one.
_CREDENTIAL = re.compile(r"[0-9a-f]{32,}")

_log = structlog.get_logger()
Kind = tuple[str, str]
"""A level and an event."""


class Limiter:
    """Each kind has its own allowance, so a flood of one hides no other."""

    def __init__(self, now: float) -> None:
        self._lock = threading.Lock()
        self._seen: Counter[Kind] = Counter()
        self._dropped: Counter[Kind] = Counter()
        self.ends_at = now + PERIOD
        self.total_dropped = 0

    def admits(self, kind: Kind) -> bool:
        with self._lock:
            self._seen[kind] += 1
            return self._seen[kind] <= BURST

    def drop(self, kind: Kind) -> None:
        with self._lock:
            self._dropped[kind] += 1
            self.total_dropped += 1

    def renew(self, now: float) -> Counter[Kind]:
        """Starts a period, and returns what the last one dropped."""
        with self._lock:
            dropped, self._dropped, self._seen = self._dropped, Counter(), Counter()
            self.ends_at = now + PERIOD
        return dropped


class Log:
    """The last of structlog's processors. A thread does the writing, as stderr may block."""

    def __init__(self, settings: Settings) -> None:
        self.limiter = Limiter(time.monotonic())
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._is_journal = _is_journal()
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._least_urgent = _PRIORITIES[settings.log_level]
        self._renderer = (
            structlog.processors.JSONRenderer(default=str)
            if settings.log_format == "json"
            # Quoting keeps a job's name or a tag from forging a line or moving the cursor.
            else structlog.dev.ConsoleRenderer(
                colors=os.isatty(_STDERR),
                repr_native_str=True,
                exception_formatter=structlog.dev.plain_traceback,
            )
        )

    def __call__(self, _logger: object, level: str, entry: EventDict) -> EventDict:
        if _PRIORITIES[level] <= self._least_urgent:
            kind = level, entry["event"]
            if self.limiter.admits(kind) and self._lines.qsize() < _MAX_QUEUED:
                self._lines.put(self._render(level, entry))
            else:
                self.limiter.drop(kind)
        raise structlog.DropEvent

    def _render(self, level: str, entry: EventDict) -> bytes:
        entry = structlog.processors.format_exc_info(None, level, {**entry, "level": level})
        if "exception" in entry:
            entry["exception"] = _CREDENTIAL.sub("[hidden]", entry["exception"])
        if not self._is_journal:
            entry["timestamp"] = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        prefix = f"<{_PRIORITIES[level]}>" if self._is_journal else ""
        lines = str(self._renderer(None, level, entry)).split("\n")
        return "".join(f"{prefix}{line}\n" for line in lines).encode(errors="backslashreplace")

    def write_until_closed(self) -> None:
        while True:
            with suppress(queue.Empty):
                line = self._lines.get(timeout=max(self.limiter.ends_at - time.monotonic(), 0))
                if line is None:
                    break
                _write(line)
            if time.monotonic() >= self.limiter.ends_at:
                self._report_drops()
        self._report_drops()

    def _report_drops(self) -> None:
        for (level, event), count in self.limiter.renew(time.monotonic()).items():
            _write(self._render(level, {"event": "dropped log lines", "of": event, "count": count}))

    def close(self) -> None:
        self._lines.put(None)


class _LibraryHandler(logging.Handler):
    """Takes the records that gRPC and asyncio would otherwise write straight to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        report = _log.error if record.levelno >= logging.ERROR else _log.warning
        text = _CREDENTIAL.sub("[hidden]", record.getMessage())
        report("a library reports", library=record.name, text=text, exc_info=record.exc_info)


@contextmanager
def writing(settings: Settings) -> Iterator[Log]:
    """It starts a thread, so it must come after any fork."""
    log = Log(settings)
    structlog.configure(processors=[log], logger_factory=structlog.ReturnLoggerFactory())
    logging.basicConfig(handlers=[_LibraryHandler()], level=logging.WARNING)
    writer = threading.Thread(target=log.write_until_closed, name="log", daemon=True)
    writer.start()
    try:
        yield log
    finally:
        log.close()
        writer.join(_FLUSH_SECONDS)


def _is_journal() -> bool:
    """A service's children inherit the variable even when their stderr leads elsewhere."""
    status = os.fstat(_STDERR)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def _write(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(_STDERR, data) :]
        except BlockingIOError:
            select.select([], [_STDERR], [])
        except OSError:
            return
