"""Caches each roster's serialized form, since it is sent to every node and to every rank."""

import weakref

from ranklink.v1 import types_pb2
from ranklinkd.core.records.values import Roster
from ranklinkd.core.work import Steps, finish
from ranklinkd.wire import codec, pieces

# Keyed by id(), since hashing a roster would walk all its members.
_packed: dict[int, list[bytes]] = {}


def pack(roster: Roster) -> Steps[list[bytes]]:
    if id(roster) not in _packed:
        remember(roster, (yield from codec.pack(types_pb2.Roster, roster)))
    return _packed[id(roster)]


def size(roster: Roster) -> int:
    return pieces.size(finish(pack(roster)))


def remember(roster: Roster, packed: list[bytes]) -> None:
    if _packed.setdefault(id(roster), packed) is packed:
        weakref.finalize(roster, _packed.pop, id(roster))
