"""Helpers for code that runs inside a rank."""

import ctypes
import os
import resource
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import psutil

from tests.tools.daemons import eventually

_PR_SET_DUMPABLE = 4
_CAPABILITY_VERSION = 0x20080522


def pattern(nbytes, seed=0):
    return np.random.default_rng(seed).integers(256, size=nbytes, dtype=np.uint8)


@contextmanager
def raises(kind, *phrases, **fields):
    """Like pytest.raises, with phrases that the message must have and values for its fields."""
    caught = SimpleNamespace()
    try:
        yield caught
    except kind as error:
        caught.error = error
    else:
        raise AssertionError(f"{kind.__name__} was not raised")
    raised = caught.error
    for phrase in phrases:
        assert phrase in str(raised), f"{phrase!r} is not in: {raised}"
    for name, value in fields.items():
        assert getattr(raised, name) == value, f"{name} is {getattr(raised, name)!r}: {raised}"


def forbid_ptrace():
    """Processes that have all called this may not touch each other's memory, even as root."""
    libc = ctypes.CDLL(None, use_errno=True)
    no_capabilities = (ctypes.c_uint32 * 6)()
    assert libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), no_capabilities) == 0
    assert libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0) == 0


def limit_locked_memory():
    forbid_ptrace()  # It drops CAP_IPC_LOCK with the rest.
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def peer_pid(group):
    """In a group of two."""
    theirs = np.zeros(1, np.int64)
    sending = group.isend(np.array([os.getpid()]), 1 - group.rank, tag=999)
    group.recv(theirs, 1 - group.rank, tag=999)
    sending.wait()
    return int(theirs[0])


def exchange(channel, seed=0, nbytes=4096):
    """Both ends call this to prove that their channel works."""
    inbox = np.zeros(nbytes, np.uint8)
    sending = channel.send(pattern(nbytes, seed), async_op=True)
    channel.recv(inbox)
    sending.wait()
    assert np.array_equal(inbox, pattern(nbytes, seed))


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    threads = psutil.Process(pid).threads()
    eventually(lambda: all(psutil.Process(t.id).status() == "stopped" for t in threads))


def thaw(pid):
    os.kill(pid, signal.SIGCONT)


def connections():
    """This rank's TCP connections. It has none but those of its channels."""
    return [c for c in psutil.Process().net_connections("tcp") if c.raddr]


def reset(connection):
    """As a firewall does: both ends get ECONNRESET, while both processes live on."""
    # Connecting to the address family AF_UNSPEC dissolves the connection.
    assert ctypes.CDLL(None).connect(connection.fd, bytes(16), 16) == 0


def resident_mib():
    return psutil.Process().memory_info().rss >> 20
