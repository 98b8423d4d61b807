"""A client made from docs/wire.md and the protos alone, as one in another language would be."""

import os
import socket
import struct
from typing import NamedTuple

import grpc

from ranklink.v1 import attach_pb2, channel_pb2, channel_pb2_grpc, job_pb2, job_pb2_grpc

HELLO, MESSAGE, OFFER, ACCEPT, DATA, PUT, GET, REPLY, DONE, NOTIFY, CREDIT, SEAL, CLOSE = range(
    1, 14
)
MAGIC = int.from_bytes(b"ranklink", "little")
UINT8, FLOAT32 = 0x0101, 0x0204
PATIENCE = 30

_HEADER = struct.Struct("<BBHIIIQQQ")


class Frame(NamedTuple):
    kind: int
    flags: int = 0
    dtype: int = 0
    arg: int = 0
    """With `high_context` above it, so that this holds a whole context."""
    seq: int = 0
    key: int = 0
    value: int = 0
    payload: bytes = b""

    def pack(self, length=None):
        length = len(self.payload) if length is None else length
        high, low = divmod(self.arg, 1 << 32)
        return _HEADER.pack(*self[:3], low, length, high, *self[4:7]) + self.payload


GREETING = Frame(HELLO, arg=1, key=MAGIC, value=1)


def send_ready(stream):
    stream.sendall(b"\1")
    assert stream.recv(1) == b"\1"


def read_frame(stream):
    if len(data := stream.recv(_HEADER.size, socket.MSG_WAITALL)) < _HEADER.size:
        raise EOFError
    header = _HEADER.unpack(data)
    payload = stream.recv(header[4], socket.MSG_WAITALL) if header[4] else b""
    return Frame(*header[:3], header[5] << 32 | header[3], *header[6:], payload)


class RawRank:
    def __init__(self, run_dir):
        self._run_dir = run_dir
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(PATIENCE)
        self.api = grpc.insecure_channel(f"unix:{run_dir}/api.sock")
        self.jobs = job_pb2_grpc.JobServiceStub(self.api)
        self.channels = channel_pb2_grpc.ChannelServiceStub(self.api)
        self.metadata = ()
        self.lease = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.api.close()
        self.socket.close()

    def attach(self, version=1, **abilities):
        self.socket.connect(f"{self._run_dir}/attach.sock")
        hello = attach_pb2.Attach(version=version, lease=self.lease, **abilities)
        self.socket.send(attach_pb2.FromRank(attach=hello).SerializeToString())
        answer, _ = self.packet()
        self.metadata = (("ranklink-token", answer.attached.token),)
        return answer

    def packet(self):
        data, descriptors, _, _ = socket.recv_fds(self.socket, 65536, 2)
        return attach_pb2.ToRank.FromString(data), descriptors

    def next(self, kind):
        while True:
            packet, descriptors = self.packet()
            if packet.HasField(kind):
                return getattr(packet, kind), descriptors
            for descriptor in descriptors:
                os.close(descriptor)

    def join(self, job, rank, size, **options):
        request = job_pb2.JoinRequest(job=job, rank=rank, world_size=size, **options)
        joined = self.jobs.Join(request, metadata=self.metadata, timeout=PATIENCE)
        self.lease, self.roster, self.rank = joined.lease, joined.roster, rank

    def restore(self, old, channels):
        """Takes over from the RawRank whose daemon has gone."""
        self.lease, self.roster, self.rank = old.lease, old.roster, old.rank
        request = job_pb2.RestoreRequest(
            lease=self.lease, roster=self.roster, rank=self.rank, channels=channels
        )
        self.jobs.Restore(request, metadata=self.metadata, timeout=PATIENCE, wait_for_ready=True)

    def create(self, **spec):
        request = channel_pb2.CreateChannelsRequest(lease=self.lease, channels=[spec])
        return self.channels.CreateChannels(request, timeout=PATIENCE).channels[0].channel

    def open_tcp(self, **spec):
        """The channel as the daemon describes it, and its socket."""
        channel = self.create(transport="tcp", **spec)
        _, (descriptor,) = self.next("channel_ready")
        stream = socket.socket(fileno=descriptor)
        stream.setblocking(True)
        send_ready(stream)
        return channel, stream
