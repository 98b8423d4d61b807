"""The library's half of the toy transport. Importing it registers the driver."""

import secrets

from ranklink import _native
from ranklink._channels import drivers
from ranklink._channels.drivers.interface import Driver
from ranklink.v1.types_pb2 import Queues


class Toy(Driver):
    """One TCP socket. Each end has a key for what it sends, and needs the peer's to receive."""

    name = "toy"
    makes_queues = True

    def make_queues(self, order):
        key = secrets.token_bytes(8)
        return [Queues(opaque=key) for _ in order.paths], key

    def descriptor_count(self, channel):
        return 1

    def connect(self, ready, made):
        return lambda sockets: _native.open_toy(sockets[0], made, ready.queues[0].opaque)


drivers.register(Toy)
