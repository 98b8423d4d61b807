"""The ranklinkd command."""

import os
import resource
import signal
import stat
import sys
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, chdir, suppress
from functools import partial
from pathlib import Path

import structlog
import uvloop

import ranklink.tls
from ranklink.console import prepare as prepare_console
from ranklink.errors import Error, InvalidArgument, Unavailable
from ranklinkd import daemon
from ranklinkd.edges.monitoring import logs
from ranklinkd.reloading import keys_of
from ranklinkd.settings import Settings, load


def main() -> int:
    # SIGHUP must not kill a daemon that is starting, and is about to read its settings anyway.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    prepare_console()
    try:
        settings, check_only = load(sys.argv[1:])
        keys = keys_of(settings)
        if settings.encrypt and (obstacle := ranklink.tls.obstacle()):
            raise Unavailable(f"encrypt is set, but {obstacle}")
        if check_only:
            print(f"the settings are valid; this node is {daemon.node_name(settings)}")
            return 0
        if not Path("/proc/self").exists():
            raise Unavailable("it needs /proc; mount that with `mount -t proc proc /proc`")
        _raise_limits()
        # The signal mask is inherited, and could block SIGTERM.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        load_again = partial(_load_in, os.path.realpath("/proc/self/cwd"))
        on_ready = _detach() if settings.detach else lambda: None
        with logs.writing(settings) as log:
            return _serve(daemon.run(settings, keys, load_again, log, on_ready))
    except Error as error:
        print(f"ranklinkd: {error}", file=sys.stderr)
        return 2 if isinstance(error, InvalidArgument) else 1
    except KeyboardInterrupt:
        return 130


def _serve(running: Coroutine[None, None, None]) -> int:
    try:
        uvloop.run(running)
    except Error:
        raise
    except Exception:
        structlog.get_logger().exception("crashed")
        return 1
    return 0


def _raise_limits() -> None:
    """The usual 1,024 descriptors are too few, and RLIMIT_FSIZE limits shared memory too."""
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE):
        _, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (hard, hard))


def _load_in(directory: str) -> Settings:
    """Loads the settings in the first working directory, which a detached daemon has left."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(chdir(directory))
        return load(sys.argv[1:])[0]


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
        null = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            # A log file stays. A pipe or a terminal belongs to whoever started the daemon.
            if not stat.S_ISREG(os.fstat(stream).st_mode):
                os.dup2(null, stream)
        os.close(null)
        # Whoever started the daemon may have stopped waiting, and other ranks may still want it.
        with suppress(BrokenPipeError):
            os.write(ready, b"1")
        os.close(ready)

    return on_ready
