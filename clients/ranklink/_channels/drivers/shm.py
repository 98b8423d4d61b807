"""Shared memory, between the ranks of one node. The daemon sends a memfd and then a socket."""

from ranklink import _native
from ranklink._channels.drivers.interface import Driver, Opener
from ranklink.v1.attach_pb2 import ChannelReady
from ranklink.v1.types_pb2 import Channel


class Shm(Driver):
    name = "shm"
    is_local = True

    def descriptor_count(self, channel: Channel) -> int:
        return 2

    def connect(self, ready: ChannelReady, prepared: None) -> Opener:
        return lambda descriptors: _native.open_shm(*descriptors)
