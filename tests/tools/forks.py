"""Runs `python -m MODULE` by forking an interpreter that has done the imports already."""

import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from tests.tools.paths import ROOT
from tests.tools.patience import PATIENCE

# These are read at start-up or by an import, so each set of values has a server of its own.
_READ_EARLY = ("PYTHON", "LD_", "LC_", "LANG", "TZ", "GRPC_", "OPENBLAS_", "OMP_", "TORCH_")

# BLAS would start its threads on import, and a fork keeps none.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}

_PIDFD_SEND_SIGNAL = 424
_libc = ctypes.CDLL(None)

_for_all = []
_servers = {}
_running = {}
_lock = threading.Lock()


class Forked:
    """Like a subprocess.Popen. Processes with another `layout` put buffers at other addresses."""

    def __init__(self, args, preload, *, env=None, cwd=None, stdout=None, stderr=None, layout=0):
        self.args = [*map(str, args)]
        self.returncode = None
        env = _ONE_THREAD | dict(env or os.environ)
        cwd = str(cwd or Path.cwd())
        request = json.dumps({"args": self.args, "env": env, "cwd": cwd, "layout": layout})
        streams = [0, stdout.fileno() if stdout else 1, stderr.fileno() if stderr else 2]
        self._report, theirs = os.pipe()
        with _lock:
            requests = _server(_for_all or preload, env)
            socket.send_fds(requests, [request.encode()], [theirs, *streams])
            os.close(theirs)
            pid, handles, _, _ = socket.recv_fds(requests, 32, 1)
        assert pid, "the fork server has ended"
        self.pid, (self._handle,) = int(pid), handles
        _running[self.pid] = self.args

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=PATIENCE):
        if self.returncode is None:
            report = select.poll()
            report.register(self._report, select.POLLIN)
            if not report.poll(timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            # The server writes this once it has reaped the process.
            self.returncode = int(os.read(self._report, 32))
            os.close(self._report)
            os.close(self._handle)
            del _running[self.pid]
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            # conda's Python has no signal.pidfd_send_signal. This fails if the process has ended.
            _libc.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, self._handle, number, 0, 0)))

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def preload_for_all(*modules):
    """For a machine on which imports take so long that each must be done only once."""
    _for_all.extend(modules)
    _server(_for_all, _ONE_THREAD | dict(os.environ))


def _server(preload, env):
    key = tuple(preload), frozenset(v for v in env.items() if v[0].startswith(_READ_EARLY))
    if key not in _servers:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.tools.fork_server", str(theirs.fileno()), *preload],
                env=env,
                cwd=ROOT,
                pass_fds=[theirs.fileno()],
            )
        ours.settimeout(PATIENCE)
        _servers[key] = ours, process
    return _servers[key][0]


def is_server(process):
    return any(server.pid == process.pid for _, server in _servers.values())


def arguments_of(process):
    """The kernel shows a forked process with its server's arguments."""
    return _running.get(process.pid) or process.cmdline()


def stop_servers():
    while _servers:
        _, (requests, process) = _servers.popitem()
        requests.close()
        assert process.wait(PATIENCE) == 0
