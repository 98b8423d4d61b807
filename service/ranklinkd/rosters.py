"""A roster's wire form, made at most once: it goes to every node, and there to every rank."""

import weakref

from ranklink.v1 import types_pb2
from ranklinkd import codec
from ranklinkd.core.values import Roster

# By the id of each roster that is still alive. A hash would walk all its members.
_packed: dict[int, bytes] = {}


def packed(roster: Roster) -> bytes:
    if id(roster) not in _packed:
        remember(roster, types_pb2.Roster(**codec.encode(roster)))
    return _packed[id(roster)]


def size(roster: Roster) -> int:
    return len(packed(roster))


def remember(roster: Roster, source: types_pb2.Roster) -> None:
    _packed[id(roster)] = source.SerializeToString()
    weakref.finalize(roster, _packed.pop, id(roster))
