"""The ranklinkd command."""

import os
import resource
import stat
import sys
from collections.abc import Callable
from contextlib import suppress

import structlog
import uvloop

from ranklink.errors import Error, InvalidArgument
from ranklinkd import daemon
from ranklinkd.keyfile import read_key
from ranklinkd.settings import Settings, load


def main() -> int:
    try:
        settings, check_only = load(sys.argv[1:])
        key = read_key(settings.key_file) if settings.key_file else None
        if check_only:
            print(f"the settings are valid; this node is {daemon.node_name(settings)}")
            return 0
        _configure_logs(settings)
        # Each rank costs two descriptors, and the usual soft limit is only 1,024.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        on_ready = _detach() if settings.detach else lambda: None
        uvloop.run(daemon.run(settings, key, on_ready))
    except Error as error:
        print(f"ranklinkd: {error}", file=sys.stderr)
        return 2 if isinstance(error, InvalidArgument) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _configure_logs(settings: Settings) -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            # Quoting keeps a job's name or a tag from forging a line or moving the cursor.
            structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), repr_native_str=True),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )


def _detach() -> Callable[[], None]:
    """Forks. The parent exits with 0 when the child calls the result, or 1 if it ends first."""
    waiting, ready = os.pipe()
    if os.fork():
        os.close(ready)
        os._exit(0 if os.read(waiting, 1) else 1)
    os.close(waiting)
    os.setsid()
    os.chdir("/")

    def on_ready() -> None:
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            # A log file stays. A pipe or a terminal belongs to whoever started the daemon.
            if not stat.S_ISREG(os.fstat(stream).st_mode):
                os.dup2(nowhere, stream)
        os.close(nowhere)
        # Whoever started the daemon may have stopped waiting, and other ranks may still want it.
        with suppress(BrokenPipeError):
            os.write(ready, b"1")
        os.close(ready)

    return on_ready
