"""A client written from docs/wire.md heals a channel with one of the library's ranks."""

import os
import socket
import struct

import grpc
import pytest

from ranklink.v1.attach_pb2 import FromRank
from tests.tools import floods
from tests.tools.inside import raises
from tests.tools.patience import PATIENCE
from tests.tools.raw_rank import GREETING, MESSAGE, Frame, RawRank

RECORD = struct.Struct("<IIQ")


def next_stream(raw, number):
    reconnected, (descriptor,) = raw.next("reconnected")
    assert (reconnected.number, reconnected.paths) == (number, [0])
    stream = socket.socket(fileno=descriptor)
    stream.setblocking(True)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(PATIENCE), 0))
    return stream


def read_record(stream):
    size, _, read = RECORD.unpack(stream.recv(RECORD.size, socket.MSG_WAITALL))
    return read, stream.recv(size, socket.MSG_WAITALL) if size else b""


def read_bytes(stream, count):
    data = b""
    while len(data) < count:
        data += read_record(stream)[1]
    return data


def test_a_raw_client_heals_before_its_ready_byte_and_inside_a_frame(daemon, launch):
    def rank(group):
        channel = group.create_channel(1, "t")
        channel.send(b"first")
        channel.recv(inbox := bytearray(6))
        return inbox

    def stream_of(text):
        return GREETING.pack() + Frame(MESSAGE, dtype=0x0101, seq=1, payload=text).pack()

    job = launch.start(rank, ranks=[0])
    theirs, mine = stream_of(b"first"), stream_of(b"second")
    with RawRank(daemon.run_dir) as raw:
        raw.attach(heals=True)
        raw.join(job.name, 1, 2)
        channel = raw.create(peer=0, tag="t", transport="tcp")
        assert channel.heals
        os.close(*raw.next("channel_ready")[1])
        with next_stream(raw, 1) as stream:
            stream.sendall(RECORD.pack(0, 0, 0) + RECORD.pack(len(mine), 0, 0) + mine[:-3])
            assert read_bytes(stream, len(theirs)) == theirs
            # A number that has been used is ignored, and a later one may skip some.
            for number in (1, 5):
                request = FromRank(reconnect={"channel_id": channel.id, "number": number})
                raw.socket.send(request.SerializeToString())
            with next_stream(raw, 5) as successor:
                assert read_record(successor) == (len(mine) - 3, b"")
                successor.sendall(RECORD.pack(0, 0, 50))
                assert read_bytes(successor, len(theirs) - 50) == theirs[50:]
                successor.sendall(RECORD.pack(3, 0, len(theirs)) + mine[-3:])
                assert job.results() == [b"second"]


@pytest.mark.parametrize("remote", [{"address": "nowhere"}, {"address": "::1", "port": 1 << 16}])
def test_a_restored_channel_s_paths_are_checked(nodes, remote):
    local = {"address": "127.0.0.2"}
    held = {"peer": 1, "local": local, "remote": local, "heals": True}
    with RawRank(nodes[0].run_dir) as raw, raises(grpc.RpcError, "restore", "remote"):
        paths = [{"local": local, "remote": remote}]
        floods.restore(raw, floods.roster(nodes), channels=[held | {"paths": paths}])
