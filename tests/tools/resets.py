"""Resets a rank's TCP connections at random moments, from a thread of that rank."""

import ctypes
import os
import random
import socket
import threading
from contextlib import contextmanager, suppress


def reset_any(chance):
    """Returns whether the rank had a connection. Descriptors may be closing meanwhile."""
    numbers = [int(name) for name in os.listdir("/proc/self/fd")]
    chance.shuffle(numbers)
    for number in numbers:
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{number}").startswith("socket:") and _reset(number):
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
