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
UINT8 = 0x0101
PATIENCE = 30

_HEADER = struct.Struct("<BBHIIIQQQ")


class Frame(NamedTuple):
    kind: int
    flags: int = 0
    dtype: int = 0
    arg: int = 0
    seq: int = 0
    key: int = 0
    value: int = 0
    payload: bytes = b""

    def pack(self, length=None):
        length = len(self.payload) if length is None else length
        return _HEADER.pack(*self[:4], length, 0, *self[4:7]) + self.payload


GREETING = Frame(HELLO, arg=1, key=MAGIC, value=1)


def send_ready(stream):
    stream.sendall(b"\1")
    assert stream.recv(1) == b"\1"


def read_frame(stream):
    header = _HEADER.unpack(stream.recv(_HEADER.size, socket.MSG_WAITALL))
    payload = stream.recv(header[4], socket.MSG_WAITALL) if header[4] else b""
    return Frame(*header[:4], *header[6:], payload)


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

    def attach(self, version=1):
        self.socket.connect(f"{self._run_dir}/attach.sock")
        hello = attach_pb2.Attach(version=version, lease=self.lease)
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
        self.lease = self.jobs.Join(request, metadata=self.metadata, timeout=PATIENCE).lease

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
