"""The first bytes of every connection to a daemon's port, which say what it is for."""

import struct
from enum import IntEnum
from hashlib import sha256

_MAGIC = b"ranklnk"
_LAYOUT = struct.Struct("7sB16s")
SIZE = _LAYOUT.size
ANSWER_SIZE = 16


class Purpose(IntEnum):
    LINK = 1
    DATA = 2
    CHECK = 3
    """Only the handshake of a link, since a new link would replace the one in use."""
    RAIL = 4
    """A data connection besides a channel's very first. It gets an `answer`."""


def answer(node: str, *, is_taken: bool) -> bytes:
    """Tells a rail's dialler which node it has reached, and whether that node knows the ticket."""
    return sha256(node.encode()).digest()[: ANSWER_SIZE - 1] + bytes([is_taken])


def pack(purpose: Purpose, ticket: bytes = b"") -> bytes:
    return _LAYOUT.pack(_MAGIC, purpose, ticket)


def unpack(data: bytes) -> tuple[Purpose, bytes]:
    """Returns the purpose and a data connection's ticket, or raises ValueError."""
    if len(data) != SIZE or not data.startswith(_MAGIC):
        raise ValueError("it is not from a ranklink daemon")
    _, purpose, ticket = _LAYOUT.unpack(data)
    return Purpose(purpose), ticket
