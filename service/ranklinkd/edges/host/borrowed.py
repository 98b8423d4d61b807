"""gRPC does not show its sockets, so they are found among the open descriptors."""

import resource
import socket
from collections.abc import Iterator
from pathlib import Path

_OPEN_FILES = Path("/proc/self/fd")


def open_numbers() -> list[int]:
    try:
        return sorted(int(path.name) for path in _OPEN_FILES.iterdir())
    except OSError:
        # Listing takes a descriptor, so every one is in use.
        return list(range(resource.getrlimit(resource.RLIMIT_NOFILE)[0]))


def sockets(numbers: list[int]) -> Iterator[socket.socket]:
    """Borrowed, since there may be no descriptor left for a copy."""
    for number in numbers:
        try:
            borrowed = socket.socket(fileno=number)
        except OSError:
            continue
        try:
            yield borrowed
        finally:
            borrowed.detach()


def listeners() -> set[int]:
    return {
        each.fileno()
        for each in sockets(open_numbers())
        if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    }
