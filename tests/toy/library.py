"""The library's half of the toy transport. Importing it registers the driver."""

import secrets

from ranklink import _native
from ranklink._channels import drivers
from ranklink._channels.drivers.interface import Driver
from ranklink.v1.types_pb2 import Queues


class Toy(Driver):
    """One TCP socket. Each end has a key for what it sends, and needs the peer's to receive."""

    name = "toy"
    prepares_paths = True

    def prepare_paths(self, request):
        key = secrets.token_bytes(8)
        return [Queues(opaque=key) for _ in request.paths], key

    def descriptor_count(self, channel):
        return 1

    def connect(self, ready, prepared):
        return lambda sockets: _native.open_toy(sockets[0], prepared, ready.queues[0].opaque)


drivers.register(Toy)
