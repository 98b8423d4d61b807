"""Resets a rank's TCP connections at random moments, from a thread of that rank."""

import ctypes
import random
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path


def reset_any(chance):
    """Returns whether the rank had a connection. Descriptors may be closing meanwhile."""
    paths = list(Path("/proc/self/fd").iterdir())
    chance.shuffle(paths)
    for path in paths:
        with suppress(OSError):
            if path.is_socket() and _reset(int(path.name)):
                return True
    return False


def _reset(number):
    with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as copy:
        if copy.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) != socket.IPPROTO_TCP:
            return False
        copy.getpeername()
        # Connecting to the address family AF_UNSPEC dissolves the connection.
        return ctypes.CDLL(None).connect(copy.fileno(), bytes(16), 16) == 0


@contextmanager
def resetting(seed, most_seconds=0.03):
    """Yields a list that grows by one for each reset. Many come while the last is being healed."""
    chance, resets, stop = random.Random(seed), [], threading.Event()

    def run():
        while not stop.wait(most_seconds * chance.random() ** 2):
            resets.extend([None] * reset_any(chance))

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield resets
    finally:
        stop.set()
        thread.join()
