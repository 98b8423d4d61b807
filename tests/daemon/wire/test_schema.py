"""Records match their protobuf messages, so a rename in Python cannot change the wire unseen."""

from dataclasses import dataclass
from typing import get_args

import pytest
from google.protobuf.descriptor import FieldDescriptor

from ranklink._protobuf import is_repeated
from ranklink.v1 import attach_pb2, channel_pb2, job_pb2, node_pb2, timeline_pb2, types_pb2
from ranklinkd.core.records import effects, events, messages, reports, timelines, values
from ranklinkd.core.work import finish
from ranklinkd.peers.v1 import peers_pb2
from ranklinkd.wire import codec, schema

ENVELOPE = peers_pb2.Envelope.DESCRIPTOR.fields_by_name
TO_RANK = attach_pb2.ToRank.DESCRIPTOR.fields_by_name
# The records that the edges convert. Those nested in them are found from their fields.
ROOTS = {
    **{kind: ENVELOPE[name].message_type for kind, name in schema.ENVELOPE_FIELDS.items()},
    **{kind: TO_RANK[schema.NOTICE_FIELDS[kind]].message_type for kind in get_args(effects.Notice)},
    events.MemoryUpdate: channel_pb2.MemoryUpdate.DESCRIPTOR,
    reports.ChannelBrief: types_pb2.Channel.DESCRIPTOR,
    reports.Diagnosis: node_pb2.DiagnoseResponse.DESCRIPTOR,
    reports.Listening: channel_pb2.ListenResponse.DESCRIPTOR,
    reports.Status: node_pb2.GetStatusResponse.DESCRIPTOR,
    reports.UserEvent: node_pb2.Event.DESCRIPTOR,
    reports.Voted: job_pb2.VoteResponse.DESCRIPTOR,
    timelines.Measurement: timeline_pb2.MeasureJobResponse.DESCRIPTOR,
    timelines.Trace: timeline_pb2.TraceJobResponse.DESCRIPTOR,
    values.Nic: node_pb2.NicStatus.DESCRIPTOR,
}
# GetStatus sends the age in its place.
NOT_SENT = {(reports.RankStatus, "started")}
SCALARS = {
    FieldDescriptor.TYPE_BOOL: bool,
    FieldDescriptor.TYPE_BYTES: bytes,
    FieldDescriptor.TYPE_DOUBLE: float,
    FieldDescriptor.TYPE_STRING: str,
}


def check(kind, message):
    for field in codec.fields_of(kind):
        if field.by_hand or (kind, field.name) in NOT_SENT:
            continue
        where = f"{kind.__name__}.{field.name} in {message.full_name}"
        proto = message.fields_by_name.get(field.name)
        assert proto, where
        assert is_repeated(proto) == field.is_list, where
        assert proto.has_presence or not field.is_optional, where
        if proto.message_type:
            assert codec.is_record(field.kind) or field.kind in schema.RECORD_CONVERSIONS, where
            check(field.kind, proto.message_type)
        else:
            assert issubclass(field.kind, SCALARS.get(proto.type, int)), where


@pytest.mark.parametrize("kind", ROOTS, ids=lambda kind: kind.__name__)
def test_each_field_has_its_name_and_type_in_the_message(kind):
    check(kind, ROOTS[kind])


def test_a_renamed_field_would_be_noticed():
    @dataclass
    class Sync:
        count: int

    with pytest.raises(AssertionError, match=r"Sync\.count"):
        check(Sync, peers_pb2.Sync.DESCRIPTOR)


def test_each_message_has_an_envelope_field_of_its_own():
    assert set(schema.ENVELOPE_FIELDS) == set(get_args(messages.Message))
    assert sorted([*schema.ENVELOPE_FIELDS.values(), "part", "queue"]) == sorted(ENVELOPE)


def test_records_and_fields_can_be_converted_by_hand(monkeypatch):
    @dataclass
    class Name:
        text: str

    @dataclass
    class Request:
        regions: tuple[Name, ...]
        offered: tuple[str, ...]

    name = schema.Conversion(lambda it: {"name": it.text}, lambda message: Name(message.name))
    offered = schema.Conversion(
        lambda it: {"drives_rdma": "rdma" in it}, lambda message: ("rdma",) * message.drives_rdma
    )
    monkeypatch.setitem(schema.RECORD_CONVERSIONS, Name, name)
    monkeypatch.setitem(schema.FIELD_CONVERSIONS, (Request, "offered"), offered)
    request = Request((Name("inbox"),) * 200, ("rdma",))
    message = peers_pb2.Want(regions=[{"name": "inbox"}] * 200, drives_rdma=True)
    assert peers_pb2.Want(**codec.encode(request)) == message
    packed = finish(codec.pack(peers_pb2.Want, request))
    assert len(packed) > 1
    assert peers_pb2.Want.FromString(b"".join(packed)) == message
    assert codec.decode(Request, message) == finish(codec.unpack(Request, message)) == request
