"""Errors on their way to other ranks."""

from asyncio import CancelledError

from ranklink.errors import Error
from ranklink.v1.types_pb2 import Fault


def to_wire(error: Error) -> Fault:
    return Fault(**error.fault_fields())


def pack(error: Error) -> bytes:
    """The form in which the native module carries an error."""
    return to_wire(error).SerializeToString()


def is_failure(raised: BaseException | None) -> bool:
    """Whether an exception that ends a `with` block means that something went wrong."""
    if isinstance(raised, SystemExit):
        return bool(raised.code)
    return isinstance(raised, Exception | KeyboardInterrupt | CancelledError)


def without_context(error: Error) -> Error:
    """Drops what this rank added to the message, which would otherwise grow at every rank."""
    return error.reworded(error.details.get("reason", str(error)))
