"""Tickets, which a data connection sends first to say which channel it belongs to.

A channel's rails connect first, each with a ticket derived from the channel's. The primary
connection comes last, and the last byte of its ticket has a bit for each rail that got through.
"""

from collections.abc import Iterable
from hashlib import sha256
from random import Random

_SECRET_BYTES = 15


def issue(random: Random) -> bytes:
    return random.randbytes(_SECRET_BYTES) + b"\0"


def for_rail(ticket: bytes, index: int) -> bytes:
    """Hashed, so that a rail which reaches a stranger does not reveal the channel's ticket."""
    return sha256(ticket + bytes([index])).digest()[:_SECRET_BYTES] + b"\0"


def with_rails(ticket: bytes, rails: Iterable[int]) -> bytes:
    return ticket[:-1] + bytes([sum(1 << index for index in rails)])


def split(shown: bytes) -> tuple[bytes, tuple[int, ...]]:
    """Undoes `with_rails`."""
    if not (bits := shown[-1]):
        return shown, ()
    return shown[:-1] + b"\0", tuple(index for index in range(1, 8) if bits >> index & 1)
