"""The library against a peer that writes its own frames, well and badly."""

import mmap
import os
import socket
import struct
from contextlib import suppress
from random import Random

import numpy as np
import pytest

import ranklink
from ranklink.v1.types_pb2 import Fault
from tests.tools import raw_rank as raw
from tests.tools.inside import raises
from tests.tools.raw_rank import GREETING, Frame, RawRank, read_frame

SIZE = 64


@pytest.fixture
def path():
    """The stand-in asks for each transport itself."""
    return "shm"


@pytest.fixture
def against(launch, daemon):
    """Starts a function as rank 0, and joins as rank 1."""
    with RawRank(daemon.run_dir) as peer:

        def start(function):
            job = launch.start(function, ranks=[0], RANKLINK_TRANSPORT="")
            peer.attach()
            peer.join(job.name, 1, 2)
            return job, peer

        yield start


def test_a_client_written_from_the_docs_can_do_everything(against):
    def rank(group):
        region = group.register(np.zeros(SIZE, np.uint8), "r")
        channel = group.create_channel(1, "t", memory=[region])
        inbox = bytearray(5)
        channel.recv(inbox)
        channel.wait(9)
        channel.send(bytes(1 << 19))
        with raises(ranklink.PeerLost, "raw is done", cause="left"):
            channel.wait(0)
        return bytes(inbox), region.array()[3:6].tobytes()

    job, peer = against(rank)
    channel, stream = peer.open_tcp(peer=0, tag="t")
    token = channel.remote_regions[0].token
    with stream:
        for frame in (
            GREETING,
            Frame(200, payload=b"a kind from a later release"),
            Frame(raw.MESSAGE, dtype=raw.UINT8, seq=1, payload=b"hello"),
            Frame(raw.PUT, seq=2, key=token, value=3, payload=b"abc"),
            Frame(raw.GET, arg=2, seq=3, key=token, value=4),
            Frame(raw.PUT, seq=4, key=token, value=SIZE - 1, payload=b"xx"),
            Frame(raw.PUT, seq=5, key=token, value=2**64 - 1, payload=b"xx"),
            Frame(raw.GET, arg=1, seq=6, key=token ^ 1),
        ):
            stream.sendall(frame.pack())
        assert [read_frame(stream) for _ in range(6)] == [
            GREETING,
            Frame(raw.DONE, seq=2),
            Frame(raw.REPLY, seq=3, payload=b"bc"),
            Frame(raw.DONE, arg=2, seq=4),
            Frame(raw.DONE, arg=2, seq=5),
            Frame(raw.REPLY, arg=1, seq=6),
        ]
        stream.sendall(Frame(raw.NOTIFY, arg=9, seq=7).pack())
        offer = read_frame(stream)
        assert offer == Frame(raw.OFFER, dtype=raw.UINT8, seq=1, value=1 << 19, payload=bytes(16))
        stream.sendall(Frame(raw.ACCEPT, seq=1).pack())
        assert read_frame(stream) == Frame(raw.DATA, seq=1, payload=bytes(1 << 19))
        fault = Fault(type="PeerLost", cause="left", message="raw is done", ranks=[1])
        stream.sendall(Frame(raw.CLOSE, payload=fault.SerializeToString()).pack())
        assert job.results() == [(b"hello", b"abc")]


def held(count):
    return (Frame(raw.MESSAGE, seq=n + 1, key=7, payload=bytes(1 << 18)) for n in range(count))


def after_greeting(*frames):
    return b"".join(frame.pack() for frame in (GREETING, *frames))


# The library has a get of 8 bytes in flight as its operation 1, and a receive of 8 bytes posted.
VIOLATIONS = {
    "no greeting": b"GET / HTTP/1.1\r\n".ljust(40),
    "too long": GREETING.pack() + Frame(raw.PUT, seq=1).pack(length=2**31),
    "out of sequence": after_greeting(Frame(raw.NOTIFY, seq=2)),
    "slot that does not exist": after_greeting(Frame(raw.NOTIFY, arg=64, seq=1)),
    "more credit": after_greeting(Frame(raw.CREDIT, value=1)),
    "overrun the window": after_greeting(*held(9)),
    "matches no request": after_greeting(Frame(raw.ACCEPT, seq=1)),
    "was not accepted": after_greeting(Frame(raw.DATA, seq=1, payload=b"x")),
    "wrong length": after_greeting(Frame(raw.REPLY, seq=1, payload=bytes(9))),
    "bad status": after_greeting(Frame(raw.REPLY, arg=9, seq=1)),
    "too much at once": after_greeting(Frame(raw.GET, arg=2**31, seq=1)),
    "has no address": after_greeting(Frame(raw.OFFER, seq=1)),
    "unknown reason": after_greeting(Frame(raw.CLOSE, arg=99)),
    "is not a Fault": after_greeting(Frame(raw.CLOSE, payload=b"\xff")),
    "longer than its offer": after_greeting(
        Frame(raw.OFFER, dtype=raw.UINT8, seq=1, value=8, payload=bytes(8)),
        Frame(raw.DATA, seq=1, payload=bytes(9)),
    ),
}


def guarded_victim(count):
    """Makes channels one after another, each with buffers that have canaries round them."""

    def rank(group):
        errors = []
        for index in range(count):
            memory = np.full(SIZE + 64, 0xCA, np.uint8)
            with group.register(memory[32 : 32 + SIZE], "r") as region:
                channel = group.create_channel(1, "t", reuse_index=index, memory=[region])
                channel.recv(memory[4:12], async_op=True)
                channel.get(memory[16:24], channel.remote("theirs"), async_op=True)
                with raises(ranklink.Error) as caught:
                    while True:
                        channel.wait(63)
                errors.append(caught.error)
                channel.destroy()
            canaries = np.r_[memory[:4], memory[12:16], memory[24:32], memory[32 + SIZE :]]
            assert (canaries == 0xCA).all()
        return errors

    return rank


def send_to_victim(peer, index, make_bytes):
    memory = [{"name": "theirs", "nbytes": 8, "token": 1}]
    channel, stream = peer.open_tcp(peer=0, tag="t", reuse_index=index, memory=memory)
    data = make_bytes(channel.remote_regions[0].token)
    with stream, suppress(ConnectionError):
        stream.sendall(data[:40])
        while data.startswith(GREETING.pack()) and read_frame(stream).kind != raw.GET:
            pass
        stream.sendall(data[40:])
        with suppress(OSError):
            stream.shutdown(socket.SHUT_WR)
        while stream.recv(1 << 16):
            pass


def test_each_violation_breaks_only_its_channel_and_is_named(against):
    job, peer = against(guarded_victim(len(VIOLATIONS)))
    for index, data in enumerate(VIOLATIONS.values()):
        send_to_victim(peer, index, lambda _, data=data: data)
    (errors,) = job.results()
    for phrase, error in zip(VIOLATIONS, errors, strict=True):
        assert phrase in str(error)
        assert (type(error), error.ranks) == (ranklink.PeerLost, [1])


def test_a_framing_version_that_cannot_work_names_both(against):
    job, peer = against(guarded_victim(1))
    send_to_victim(peer, 0, lambda _: GREETING._replace(arg=5, value=3).pack())
    ((error,),) = job.results()
    assert isinstance(error, ranklink.Mismatch)
    assert "rank 1 speaks versions 3 to 5, and rank 0 version 1" in str(error)


def random_frames(random, token):
    edges = [0, 1, 7, 8, 9, SIZE - 1, SIZE, SIZE + 1, 2**31, 2**32 - 1]
    seq, frames = 1, []
    for _ in range(random.randrange(1, 8)):
        kind, flags = random.randrange(1, 13), random.randrange(4)
        numbered = kind in (raw.MESSAGE, raw.OFFER, raw.PUT, raw.GET, raw.NOTIFY, raw.SEAL)
        frame = Frame(
            kind,
            flags,
            random.choice([raw.UINT8, 0]),
            random.choice([0, 0, *edges]),
            seq if numbered else random.randrange(3),
            random.choice([0, token]),
            random.choice([*edges, 2**64 - 1, 2**64 - 8]),
            random.randbytes(random.choice(edges[:8])),
        )
        seq += numbered and not (kind in (raw.PUT, raw.GET) and flags & 1)
        frames.append(frame)
    return after_greeting(*frames, Frame(raw.CLOSE, arg=3)) + random.randbytes(random.randrange(99))


@pytest.mark.timeout(600)
def test_random_frames_never_write_outside_a_buffer(against, repeats):
    count, random = repeats(150, 5000), Random(11)
    job, peer = against(guarded_victim(count))
    for index in range(count):
        send_to_victim(peer, index, lambda token: random_frames(random, token))
    (errors,) = job.results()
    assert {"stale", "link_down"} <= {error.cause for error in errors}


# From docs/wire.md: a side's size, and where its ring's first slot lies.
SIDE_BYTES, FIRST_SLOT = 311424, 32832


@pytest.mark.parametrize("length", [0, 2**18 + 1, 2**32 - 1])
def test_a_ring_record_with_a_bad_length_is_refused(against, length):
    def rank(group):
        with raises(ranklink.PeerLost, "a ring record has a bad length"):
            group.create_channel(1, "t").wait(0)

    job, peer = against(rank)
    peer.create(peer=0, tag="t")
    _, (memfd, bell) = peer.next("channel_ready")
    with socket.socket(fileno=bell) as notes, mmap.mmap(memfd, 2 * SIDE_BYTES) as segment:
        with pytest.raises(PermissionError):
            os.ftruncate(memfd, 0)
        os.close(memfd)
        raw.send_ready(notes)
        struct.pack_into("<Q", segment, SIDE_BYTES + FIRST_SLOT, length << 32 | 1)
        notes.send(bytes(32))
        assert job.results() == [None]
