"""Errors as they cross the native layer and the wire."""

from asyncio import CancelledError

from google.protobuf.message import DecodeError

from ranklink._native import Code
from ranklink.errors import (
    Cause,
    Error,
    InvalidArgument,
    Mismatch,
    PeerLost,
    StaleHandle,
    Unavailable,
)
from ranklink.v1.types_pb2 import Fault, Roster

_PLAIN = {Code.INVALID: InvalidArgument, Code.STALE: StaleHandle, Code.UNAVAILABLE: Unavailable}


def pack(error: Error) -> bytes:
    return Fault(**error.fault_fields()).SerializeToString()


def is_failure(raised: BaseException | None) -> bool:
    """Whether an exception that ends a `with` block means that something went wrong."""
    return (
        bool(raised.code)
        if isinstance(raised, SystemExit)
        else isinstance(raised, Exception | KeyboardInterrupt | CancelledError)
    )


def at_its_source(error: Error) -> Error:
    """Without what this rank has added, so that a message does not grow along a cascade."""
    return error.reworded(error.details.get("reason", str(error)))


def unpack(code: Code, data: bytes, roster: Roster, rank: int, peer: int) -> Error:
    """A native failure on the channel between `rank` and `peer`."""
    if code is Code.STATED:
        try:
            return Error.from_fault(Fault.FromString(data))
        except DecodeError:
            code, data = Code.PROTOCOL, b"a reason is not a Fault"
    text = data.decode(errors="replace")
    if code is Code.MISMATCH:
        return Mismatch(text, ranks=sorted((rank, peer)))
    if code in (Code.HANGUP, Code.CUT):
        return blame(PeerLost, Cause.LINK_DOWN, roster, peer, f"cannot be reached: {text}")
    if code is Code.PROTOCOL:
        deed = f"and rank {rank} dropped their channel, as its framing was broken: {text}"
        return blame(PeerLost, Cause.LINK_DOWN, roster, peer, deed)
    return _PLAIN[code](text, ranks=[peer])


def blame(kind: type[Error], cause: str, roster: Roster, rank: int, deed: str) -> Error:
    """An error that names a rank, with its node and pid."""
    return kind.about(rank, node_of(roster, rank), roster.members[rank].pid, cause, deed)


def node_of(roster: Roster, rank: int) -> str:
    return roster.sites[roster.members[rank].site].node
