from dataclasses import is_dataclass, replace
from typing import get_args, get_origin, get_type_hints

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranklink import errors
from ranklink.v1.types_pb2 import Queues
from ranklinkd.core.records import messages
from ranklinkd.core.records.values import PathData
from ranklinkd.core.work import finish
from ranklinkd.peers import handshake, preamble
from ranklinkd.peers.frames import Framer
from ranklinkd.peers.handshake import Handshake, Identity, Refused
from ranklinkd.peers.v1.peers_pb2 import Batch, Greeting, Hello
from ranklinkd.wire import codec
from tests.tools.frames import pack, unpack

KEY = bytes(range(32))
A, B = Identity("a", "boot-a", (KEY,)), Identity("b", "boot-b", (KEY,))


def values(hint):
    """Values of one of the core's types, with integers that fit the wire."""
    if hint is errors.Error:
        return st.builds(errors.PeerLost, st.text(), ranks=st.lists(values(int)), pid=values(int))
    if hint is PathData:
        queues = st.builds(Queues, gid=st.binary(), numbers=st.lists(values(int), max_size=2))
        opaque = (queues | st.builds(Queues, opaque=st.binary())).map(Queues.SerializeToString)
        return st.builds(PathData, opaque) | st.builds(PathData, refusal=st.text())
    if is_dataclass(hint) or hasattr(hint, "_fields"):
        return st.builds(hint, **{name: values(h) for name, h in get_type_hints(hint).items()})
    if get_origin(hint) is tuple:
        return st.lists(values(get_args(hint)[0]), max_size=2).map(tuple)
    if get_args(hint):
        return st.one_of(map(values, get_args(hint)))
    if hint is float:
        # NaN would differ from itself.
        return st.floats(allow_nan=False)
    return st.integers(1, 2**32 - 1) if hint is int else st.from_type(hint)


def shake(dialler, listener):
    """Returns all that the dialler sent."""
    sent = [dialler.start()]
    while sent[-1]:
        sent.append(dialler.receive(listener.receive(sent[-1])))
    return sent[:-1]


def framers():
    dialler, listener = Handshake(A, dialling=True), Handshake(B, dialling=False)
    shake(dialler, listener)
    assert (dialler.peer.node, listener.peer.boot) == ("b", "boot-a")
    return dialler.framer, listener.framer


@given(st.lists(values(messages.Message), max_size=4), st.booleans())
def test_every_message_survives_the_link(sent, is_large):
    sender, receiver = framers()
    received = unpack(receiver, pack(sender, *sent), is_large)
    assert [(type(m), codec.encode(m)) for m in received] == [
        (type(m), codec.encode(m)) for m in sent
    ]


@pytest.mark.parametrize(
    ("listener", "phrase"),
    [
        (Identity("b", "boot", (bytes(32),)), "have different cluster keys"),
        (Identity("b", "boot", ()), "has no cluster key"),
        (Identity("a", "another boot", (KEY,)), "two daemons are named 'a'"),
    ],
)
def test_a_refusal_reaches_the_dialler(listener, phrase):
    dialler = Handshake(A, dialling=True)
    with pytest.raises(Refused, match=phrase) as refused:
        shake(dialler, Handshake(listener, dialling=False))
    with pytest.raises(Refused, match=phrase):
        dialler.receive(refused.value.reply)
    assert dialler.framer is None


def test_reaching_the_wrong_node_is_refused():
    with pytest.raises(Refused, match="node 'b' answered where node 'c' was expected"):
        shake(Handshake(A, dialling=True, expected="c"), Handshake(B, dialling=False))


def test_a_recorded_handshake_cannot_be_replayed():
    hello, proof = shake(Handshake(A, dialling=True), Handshake(B, dialling=False))
    listener = Handshake(B, dialling=False)
    listener.receive(hello)
    with pytest.raises(Refused):
        listener.receive(proof)


def test_a_dialler_s_own_proof_cannot_be_reflected():
    dialler = Handshake(A, dialling=True)
    proof = dialler.receive(dialler.start())
    with pytest.raises(Refused):
        dialler.receive(proof)


def test_versions_that_cannot_work_are_both_named():
    newer = Hello(version=handshake.VERSION + 2, oldest_version=handshake.VERSION + 1, node="a")
    with pytest.raises(Refused, match="node 'a' speaks 2 to 3, and node 'b' 1 to 1") as refused:
        Handshake(B, dialling=False).receive(Greeting(hello=newer).SerializeToString())
    assert isinstance(refused.value.error, errors.Mismatch)


@given(st.lists(st.binary(max_size=80), min_size=2, max_size=2))
def test_arbitrary_greetings_are_refused(greetings):
    listener = Handshake(B, dialling=False)
    with pytest.raises(Refused):
        list(map(listener.receive, greetings))


@given(st.data())
def test_a_changed_frame_is_refused(data):
    sender, receiver = framers()
    frame = bytearray(pack(sender, messages.Sync(7)))
    frame[data.draw(st.integers(0, len(frame) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(ValueError, match="not authentic"):
        unpack(receiver, bytes(frame))


def test_a_frame_cannot_be_repeated_or_sent_back():
    sender, receiver = framers()
    frame = pack(sender, messages.Sync(7))
    assert unpack(receiver, frame) == (messages.Sync(7),)
    for framer in (receiver, sender):
        with pytest.raises(ValueError, match="not authentic"):
            unpack(framer, frame)


def test_kinds_and_fields_from_a_later_release_are_passed_over():
    framer = Framer(sending_key=KEY, receiving_key=KEY)
    unknown_field = b"\xf8\x07\x01"
    batch = Batch()
    batch.messages.add().MergeFromString(unknown_field)
    batch.messages.add().sync.MergeFromString(b"\x08\x07" + unknown_field)
    frame = b"".join(finish(framer.seal([batch.SerializeToString()])))
    assert unpack(framer, frame) == (messages.Sync(7),)


@given(st.binary(max_size=30))
def test_a_stray_preamble_is_refused(data):
    with pytest.raises(ValueError, match="not from a ranklink daemon"):
        preamble.unpack(data)


@pytest.mark.parametrize("asking", [0, 1], ids=["dialler", "listener"])
def test_a_request_for_encryption_cannot_be_stripped(asking):
    def stripped(data):
        greeting = Greeting.FromString(data)
        if greeting.HasField("hello"):
            greeting.hello.encrypt = False
        return greeting.SerializeToString()

    dialler, listener = (
        Handshake(replace(each, encrypt=n == asking, can_encrypt=True), dialling=n == 0)
        for n, each in enumerate((A, B))
    )
    proof = dialler.receive(stripped(listener.receive(stripped(dialler.start()))))
    with pytest.raises(Refused):
        listener.receive(proof)


def test_each_link_has_a_secret_of_its_own():
    secrets = set()
    for _ in range(2):
        dialler = Handshake(replace(A, can_encrypt=True), dialling=True)
        shake(dialler, listener := Handshake(replace(B, can_encrypt=True), dialling=False))
        assert dialler.secret == listener.secret
        secrets.add(dialler.secret)
    assert len(secrets - {b"", KEY}) == 2
