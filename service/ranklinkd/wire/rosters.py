"""A roster's serialized forms: plain for ranks and the first release, and compressed for links.

Each is made once, since it is sent to several nodes and to every rank.
"""

import weakref
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from google.protobuf.message import DecodeError

from ranklink.v1 import types_pb2
from ranklinkd.core.limits import ROSTER_BYTES
from ranklinkd.core.records.values import Roster
from ranklinkd.core.work import Steps
from ranklinkd.wire import codec, pieces
from ranklinkd.wire.pieces import PIECE_BYTES

# Most of what is left is the ranks' random tickets, which no level shrinks.
_LEVEL = 1
# A step of the core may compress this much.
_BYTES_PER_STEP = 4 << 10


class _Forms(NamedTuple):
    plain: list[bytes]
    compressed: list[bytes]
    """Empty until it is needed."""


# Keyed by id(), since hashing a roster would walk all its members.
_packed: dict[int, _Forms] = {}


def pack(roster: Roster) -> Steps[list[bytes]]:
    if id(roster) not in _packed:
        remember(roster, (yield from codec.pack(types_pb2.Roster, roster)))
    return _packed[id(roster)].plain


def compress(roster: Roster) -> Steps[list[bytes]]:
    """The pieces of one zlib stream."""
    plain = yield from pack(roster)
    forms = _packed[id(roster)]
    if not forms.compressed:
        stream, blocks = zlib.compressobj(_LEVEL), []
        for piece in plain:
            for at in range(0, len(piece), _BYTES_PER_STEP):
                if block := stream.compress(piece[at : at + _BYTES_PER_STEP]):
                    blocks.append(block)
                yield
        forms.compressed[:] = [*blocks, stream.flush()]
    return forms.compressed


def inflate(blocks: Iterable[bytes]) -> Steps[Roster]:
    """The inverse of `compress`. Raises ValueError."""
    stream, forms, whole = zlib.decompressobj(), _Forms([], []), bytearray()
    try:
        for block in blocks:
            forms.compressed.append(block)
            while piece := stream.decompress(block, PIECE_BYTES):
                forms.plain.append(piece)
                whole += piece
                if len(whole) > ROSTER_BYTES:
                    raise ValueError(f"a roster is past the limit of {ROSTER_BYTES} bytes")
                block = stream.unconsumed_tail
                yield
        if not stream.eof:
            raise ValueError("a roster is cut short")
        yield from pieces.merge(message := types_pb2.Roster(), memoryview(whole))
    except (zlib.error, DecodeError) as error:
        raise ValueError("a roster is malformed") from error
    roster = yield from codec.unpack(Roster, message)
    remember(roster, forms.plain)
    _packed[id(roster)] = forms
    return roster


def size(roster: Roster) -> Steps[tuple[int, int]]:
    """Plain, and compressed."""
    return pieces.size((yield from pack(roster))), pieces.size((yield from compress(roster)))


def remember(roster: Roster, packed: list[bytes]) -> None:
    if id(roster) not in _packed:
        _packed[id(roster)] = _Forms(packed, [])
        weakref.finalize(roster, _packed.pop, id(roster))
