"""Makes a job's ranks use one private daemon, though each might pick a different directory.

The first rank binds an abstract Unix socket that is named after the user and the job, which needs
no file system. Each later rank connects, and is sent the directory and the listening socket itself,
so the choice lasts as long as any of the ranks.
"""

import errno
import math
import os
import socket
import struct
import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from weakref import WeakSet

from ranklink._async.background import Background
from ranklink._async.steps import Signal, Steps, pause, readable, until_set
from ranklink._config.options import Options
from ranklink._daemon import run_dirs
from ranklink._daemon.run_dirs import RunDir

# If every rank that holds the listener is frozen, a later rank uses its own choice.
_ANSWER_SECONDS = 5.0
_RETRY_PAUSE = 0.01
_MAX_PATH_BYTES = 4096
_CREDENTIALS = struct.Struct("iII")

_listeners: WeakSet[socket.socket] = WeakSet()


def choose(options: Options, background: Background, deadline: float) -> Steps[RunDir]:
    """Returns the run directory, and sends it to later ranks until `background` stops."""
    own = run_dirs.find(options.run_dir)
    if not own.is_private or options.world_size == 1:
        return own
    name = _name(options.job, options.secret)
    deadline = min(deadline, time.monotonic() + _ANSWER_SECONDS)
    # The name may be another user's, or a sandbox may forbid it.
    with suppress(OSError):
        while time.monotonic() < deadline:
            listener, chosen = _bind(name), own
            if not listener and (answer := (yield from _ask(name, deadline))):
                listener, chosen = answer
            if listener:
                _listeners.add(listener)
                # A task that is cancelled before it starts would not close the listener.
                background.start(_answer_all(listener, chosen, started := Signal()))
                yield from until_set(started, deadline)
                # A rank in a container may not have that directory.
                return own if run_dirs.obstacle(chosen) else chosen
            yield from pause(_RETRY_PAUSE)
    return own


def _name(job: str, secret: str) -> str:
    return f"\0ranklink-{os.geteuid()}-{sha256(ascii((job, secret)).encode()).hexdigest()[:32]}"


def _new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.setblocking(False)
    return made


def _bind(name: str) -> socket.socket | None:
    with _new_socket() as listener:
        try:
            listener.bind(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return None
        listener.listen(socket.SOMAXCONN)
        return listener.dup()


def _check_user(connection: socket.socket) -> None:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(packed)[1] != os.geteuid():
        raise PermissionError


def _ask(name: str, deadline: float) -> Steps[tuple[socket.socket, RunDir] | None]:
    with _new_socket() as connection, suppress(ConnectionError, BlockingIOError):
        connection.connect(name)
        _check_user(connection)
        yield from readable(connection.fileno(), deadline)
        directory, numbers, _, _ = socket.recv_fds(connection, _MAX_PATH_BYTES, 1)
        if numbers:
            listener = socket.socket(fileno=numbers[0])
            listener.set_inheritable(False)
            listener.setblocking(False)
            return listener, RunDir(Path(os.fsdecode(directory)), is_private=True)
    return None


def _answer_all(listener: socket.socket, chosen: RunDir, started: Signal) -> Steps[None]:
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener.fileno()))
    with listener:
        started.set()
        while (yield from readable(listener.fileno(), math.inf)):
            try:
                with listener.accept()[0] as connection:
                    _check_user(connection)
                    connection.sendmsg([bytes(chosen.path)], [rights], socket.MSG_NOSIGNAL)
            except OSError:
                # Another rank was quicker, or this one has no descriptor to spare.
                yield from pause(_RETRY_PAUSE)


def _close_all() -> None:
    """A forked child would keep the name, and never answer."""
    for listener in _listeners:
        listener.close()


os.register_at_fork(after_in_child=_close_all)
