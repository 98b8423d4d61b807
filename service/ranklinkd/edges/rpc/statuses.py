"""An Error as a gRPC status, in trailers that every client accepts."""

import asyncio
from collections.abc import Iterator
from typing import NoReturn
from urllib.parse import quote

import grpc
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status

from ranklink import errors
from ranklink.v1.types_pb2 import Fault
from ranklinkd.core.wording import MAX_RANKS
from ranklinkd.edges.rpc.calls import Context

_DETAILS_KEY = "grpc-status-details-bin"
# Clients accept 8 KiB of trailers, which includes their names and the other trailers.
_MAX_BYTES = 7 << 10
_SHORT_BYTES = 256
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_CODES = {
    errors.InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Mismatch: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Timeout: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.PeerLost: grpc.StatusCode.ABORTED,
    errors.StaleHandle: grpc.StatusCode.NOT_FOUND,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.PermissionDenied: grpc.StatusCode.PERMISSION_DENIED,
}


async def abort(context: Context, error: errors.Error) -> NoReturn:
    code = _CODES.get(type(error), grpc.StatusCode.UNKNOWN)
    status = next(each for each in _statuses(code, error) if _size(each) <= _MAX_BYTES)
    await end(context, code, status.message, (_DETAILS_KEY, status.SerializeToString()))


async def end(
    context: Context, code: grpc.StatusCode, message: str, *trailers: tuple[str, bytes]
) -> NoReturn:
    try:
        await context.abort(code, message, trailers)
    except grpc.aio.InternalError:
        # gRPC has ended the call itself, as it does when a request is too large.
        raise asyncio.CancelledError from None


def _statuses(code: grpc.StatusCode, error: errors.Error) -> Iterator[Status]:
    """Yields ever shorter statuses. The Fault's message, which users see, is truncated last."""
    fault = Fault(**error.fault_fields())
    yield _status(code, fault, fault.message)
    del fault.ranks[MAX_RANKS:]
    yield _status(code, fault, fault.message)
    short = _truncate(fault.message, _SHORT_BYTES)
    fault.cause, fault.node = (
        _truncate(fault.cause, _SHORT_BYTES),
        _truncate(fault.node, 2 * _SHORT_BYTES),
    )
    while True:
        yield _status(code, fault, short)
        del fault.ranks[len(fault.ranks) * 3 // 4 + 1 :]
        fault.message = _truncate(fault.message, len(fault.message.encode()) * 3 // 4)


def _truncate(text: str, limit: int) -> str:
    data = text.encode()
    return text if len(data) <= limit else f"{data[:limit].decode(errors='ignore')}..."


def _size(status: Status) -> int:
    """The message travels percent-encoded, and the details in base64."""
    return len(quote(status.message, _UNESCAPED)) + status.ByteSize() * 4 // 3


def _status(code: grpc.StatusCode, fault: Fault, message: str) -> Status:
    info = ErrorInfo(
        reason=fault.cause.upper(),
        domain="ranklink",
        metadata={
            "type": fault.type,
            "cause": fault.cause,
            "ranks": ",".join(map(str, fault.ranks)),
            "node": fault.node,
        },
    )
    status = Status(code=code.value[0], message=message)
    status.details.add().Pack(info)
    status.details.add().Pack(fault)
    return status
