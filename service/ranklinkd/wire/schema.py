"""How the core's records map to protobuf messages, beyond `codec`'s matching of field names.

tests/daemon/wire/test_schema.py checks every record against its message, so a field that is
renamed on one side fails there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ranklink.errors import Error
from ranklinkd.core.records import messages


class Conversion(NamedTuple):
    encode: Callable[[Any], dict[str, Any]]
    """Takes a value, and returns keyword arguments of the protobuf message."""
    decode: Callable[[Any], Any]
    """Takes the protobuf message, and returns the value."""


RECORD_CONVERSIONS: dict[type, Conversion] = {
    Error: Conversion(Error.fault_fields, Error.from_fault),
}
"""Types that are converted by hand. That takes one step, so they must have no long list."""

FIELD_CONVERSIONS: dict[tuple[type, str], Conversion] = {}
"""Single fields that are converted by hand, to and from any fields of their record's message."""

ENVELOPE_FIELDS: dict[type[messages.Message], str] = {
    messages.Ping: "ping",
    messages.Sync: "sync",
    messages.Synced: "synced",
    messages.Enrol: "enrol",
    messages.Withdraw: "withdraw",
    messages.Rejected: "rejected",
    messages.Formed: "formed",
    messages.Missed: "missed",
    messages.Gone: "gone",
    messages.Want: "want",
    messages.Unwant: "unwant",
    messages.Offer: "offer",
    messages.Hold: "hold",
    messages.Publish: "publish",
    messages.Drop: "drop",
    messages.Running: "running",
    messages.Inspect: "inspect",
    messages.Inspected: "inspected",
    messages.Propose: "propose",
    messages.Answer: "answer",
}
"""The field of peers.proto's Envelope that carries each message between daemons."""
