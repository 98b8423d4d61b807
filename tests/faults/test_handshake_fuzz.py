"""A seeded fuzzer that stands between the two ends of a link's handshake."""

import socket
import struct
from contextlib import suppress
from random import Random

import pytest
from google.protobuf.message import DecodeError

from ranklink.v1.node_pb2 import CheckPeersRequest
from ranklink.v1.node_pb2_grpc import NodeServiceStub
from ranklinkd.core.records.messages import Sync
from ranklinkd.peers import preamble
from ranklinkd.peers.handshake import MAX_GREETING_BYTES, Handshake, Identity, Refused
from ranklinkd.peers.v1.peers_pb2 import Greeting
from ranklinkd.settings.keyfile import read_keys
from tests.tools.daemons import PATIENCE, eventually, holdings
from tests.tools.frames import pack, unpack
from tests.tools.raw_rank import RawRank

KEY = bytes(range(32))
TEXTS = "", "a", "b", "node0", "\0", "\x1b[2J\n", "%s{}", "\u8bad" * 1000
GREETINGS = 4


def mutate(random, data, earlier):
    """`earlier` holds greetings of this handshake and of others."""
    at, other = random.randrange(len(data) + 1), random.choice(earlier)
    flipped = bytes(byte ^ 1 << random.randrange(8) for byte in data[at : at + 1])
    return random.choice(
        [
            data[:at] + flipped + data[at + 1 :],
            data[:at] + random.randbytes(random.randint(1, 9)) + data[at:],
            data[:at] + data[at + random.randint(1, 9) :],
            data[:at] + b"\xff" * 11,
            data[:at],
            data[:at] + other[random.randrange(len(other) + 1) :],
            data + other,
            other,
            _with_a_field_changed(random, data),
            _with_a_field_changed(random, data),
            Greeting(refusal=random.choice(TEXTS), reason=random.choice(TEXTS)).SerializeToString(),
            data.ljust(MAX_GREETING_BYTES + random.randint(-1, 1), b"\0"),
        ]
    )


def _with_a_field_changed(random, data):
    greeting = _parsed(data)
    field = random.choice(greeting.hello.DESCRIPTOR.fields)
    values = {str: TEXTS, int: (0, 1, 2, 2**32 - 1), bool: (False, True), bytes: (b"", bytes(32))}
    value = random.choice(values[type(getattr(greeting.hello, field.name))])
    setattr(greeting.hello, field.name, value)
    return greeting.SerializeToString()


def _parsed(data):
    with suppress(DecodeError):
        return Greeting.FromString(data)
    return Greeting()


class Meddler:
    """It changes some greetings, and knows whether that could go unnoticed."""

    def __init__(self, seed, earlier):
        self._random = Random(seed)
        self._earlier = earlier
        self._targets = self._random.sample(range(GREETINGS), self._random.choice([0, 1, 1, 1, 2]))
        self._count = 0
        self.has_forged = False

    def __call__(self, data):
        self._earlier[:] = [*self._earlier[-8:], data]
        number, passed = self._count, data
        self._count += 1
        if number in self._targets:
            passed = mutate(self._random, data, self._earlier)
        # The proofs cover every byte of the hellos. A proof counts only for its value.
        is_same = passed == data if number < 2 else _parsed(passed).proof == _parsed(data).proof
        self.has_forged |= not is_same
        return passed


@pytest.mark.timeout(900)
def test_a_handshake_passes_exactly_when_nothing_was_forged(repeats):
    earlier, passes = [], 0
    count = repeats(2000, 500_000)
    for seed in range(count):
        dialler = Handshake(Identity("a", "1", (KEY,)), dialling=True)
        listener = Handshake(Identity("b", "2", (bytes(32), KEY)), dialling=False)
        meddle, data = Meddler(seed, earlier), dialler.start()
        with suppress(Refused):
            for end in (listener, dialler, listener, dialler):
                data = meddle(data)
                was_forged = meddle.has_forged
                data = end.receive(data)
                assert not (end.framer and was_forged), seed
        assert bool(dialler.framer) != meddle.has_forged, seed
        if dialler.framer:
            assert unpack(listener.framer, pack(dialler.framer, Sync(seed))) == (Sync(seed),)
            passes += 1
    assert count // 10 < passes < count // 2


def talk(stream, handshake, meddle):
    """As one end, against a daemon. Returns whether this end passed."""
    with stream.makefile("rb") as reader, suppress(Refused, ConnectionError):
        data = handshake.start()
        while True:
            if data:
                data = meddle(data)
                stream.sendall(struct.pack(">I", len(data)) + data)
            if handshake.framer or len(head := reader.read(4)) < 4:
                break
            data = handshake.receive(meddle(reader.read(*struct.unpack(">I", head))))
    return bool(handshake.framer)


@pytest.mark.timeout(900)
def test_a_real_daemon_is_never_fooled_and_leaks_nothing(start_nodes, key_file, repeats):
    (node,) = start_nodes(1)
    host, port = node.address.split(":")
    identity, earlier = Identity("fuzzer", "1", read_keys(key_file)), []
    with RawRank(node.run_dir) as rank, socket.create_server(("127.0.0.9", 0)) as server:
        rank.attach()
        rank.join("alone", 0, 1)
        server.settimeout(PATIENCE)
        request = CheckPeersRequest(peers=[f"127.0.0.9:{server.getsockname()[1]}"], timeout=30)
        # The event loop opens a spare at its first connection.
        most = holdings(node.process.pid)[0] + 1
        for seed in range(repeats(100, 10_000)):
            meddle = Meddler(seed, earlier)
            with socket.create_connection((host, int(port)), PATIENCE) as stream:
                stream.sendall(preamble.pack(preamble.Purpose.LINK))
                has_passed = talk(stream, Handshake(identity, dialling=True), meddle)
            assert not (has_passed and meddle.has_forged), seed

            meddle = Meddler(seed, earlier)
            checking = NodeServiceStub(rank.api).CheckPeers.future(request, metadata=rank.metadata)
            with server.accept()[0] as stream:
                stream.settimeout(PATIENCE)
                stream.recv(preamble.SIZE, socket.MSG_WAITALL)
                talk(stream, Handshake(identity, dialling=False, is_check=True), meddle)
            (check,) = checking.result().checks
            assert (check.outcome == "ok") != meddle.has_forged, (seed, check)
        eventually(lambda: holdings(node.process.pid)[0] <= most)
    assert "link up" in node.log()
    assert "\x1b" not in node.log()
