"""How the core's records map to protobuf messages, beyond `codec`'s matching of field names.

tests/daemon/wire/test_schema.py checks every record against its message, so a field that is
renamed on one side fails there.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from ranklink.errors import Error
from ranklink.v1.types_pb2 import Queues
from ranklinkd.core.records import effects, messages, reports
from ranklinkd.core.records.values import PathData


class Conversion(NamedTuple):
    encode: Callable[[Any], dict[str, Any]]
    """Takes a value, and returns keyword arguments of the protobuf message."""
    decode: Callable[[Any], Any]
    """Takes the protobuf message, and returns the value."""


def _encode_path_data(data: PathData) -> dict[str, Any]:
    fields = Queues.FromString(data.opaque).ListFields()
    return {field.name: value for field, value in fields} | {"refusal": data.refusal}


def decode_path_data(queues: Queues) -> PathData:
    """The core holds the message as bytes, since its fields depend on the transport."""
    if queues.refusal:
        return PathData(refusal=queues.refusal)
    queues.DiscardUnknownFields()
    return PathData(queues.SerializeToString())


def decode_transports(message: Any) -> tuple[str, ...]:
    """Of an Attach or a Want. The first release knew only RDMA, which has a field of its own."""
    others = tuple(message.transports[:])
    return ("rdma", *others) if message.drives_rdma else others


def _encode_transports(names: tuple[str, ...]) -> dict[str, Any]:
    return {"drives_rdma": "rdma" in names, "transports": [n for n in names if n != "rdma"]}


def _named(field: str) -> Conversion:
    """For a field that has another name in its message. Released names cannot change."""
    return Conversion(lambda value: {field: value}, attrgetter(field))


_QUEUES = Conversion(
    lambda data: {"queues": list(map(_encode_path_data, data))},
    lambda message: tuple(map(decode_path_data, message.queues[:])),
)
_PREPARED_TRANSPORT = Conversion(
    lambda name: {"transport": "" if name == "rdma" else name},
    lambda message: message.transport or "rdma",
)

RECORD_CONVERSIONS: dict[type, Conversion] = {
    Error: Conversion(Error.fault_fields, Error.from_fault),
}
"""Types that are converted by hand. That takes one step, so they must have no long list."""

FIELD_CONVERSIONS: dict[tuple[type, str], Conversion] = {
    (messages.Want, "transports"): Conversion(_encode_transports, decode_transports),
    (messages.Propose, "transport"): _PREPARED_TRANSPORT,
    (effects.PreparePaths, "transport"): _PREPARED_TRANSPORT,
    (messages.Want, "want_id"): _named("ask"),
    (messages.Propose, "want_id"): _named("ask"),
    (messages.Offer, "want_id"): _named("ask"),
    (messages.Offer, "note"): _named("shortfall"),
    (reports.JobStatus, "labels"): Conversion(
        lambda labels: {"labels": dict(labels)}, lambda message: tuple(message.labels.items())
    ),
    (messages.Answer, "path_data"): _QUEUES,
    (messages.Offer, "path_data"): _QUEUES,
    (effects.ChannelReady, "path_data"): _QUEUES,
}
"""Single fields that are converted by hand, to and from any fields of their record's message."""

ENVELOPE_FIELDS: dict[type[messages.Message], str] = {
    messages.Ping: "ping",
    messages.Sync: "sync",
    messages.Synced: "synced",
    messages.Enrol: "enrol",
    messages.Withdraw: "withdraw",
    messages.Rejected: "rejected",
    messages.Formed: "formed",
    messages.Relayed: "relayed",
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
    messages.Stuck: "stuck",
    messages.Verdict: "verdict",
    messages.Resumed: "resumed",
    messages.Poll: "poll",
    messages.Ballot: "ballot",
    messages.Awaited: "awaited",
    messages.Decided: "decided",
    messages.Seek: "seek",
    messages.Found: "found",
    messages.Reask: "reask",
    messages.Reoffer: "reoffer",
    messages.Redialled: "redialled",
    messages.ReadTimelines: "read_timelines",
    messages.TimelinesRead: "timelines_read",
}
"""The field of peers.proto's Envelope that carries each message between daemons."""

NOTICE_FIELDS: dict[type[effects.Notice], str] = {
    effects.ChannelReady: "channel_ready",
    effects.MemoryChanged: "memory_changed",
    effects.ChannelClosed: "channel_closed",
    effects.PreparePaths: "make_queues",
    effects.FreePaths: "free_queues",
    effects.RankGone: "rank_gone",
    effects.Reconnected: "reconnected",
}
"""The field of attach.proto's ToRank that carries each notice."""
