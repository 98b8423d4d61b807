"""What a transport's driver does for a rank."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ClassVar, Protocol

from ranklink._native import Descriptor, TlsConnection, Transport
from ranklink.errors import Unavailable
from ranklink.v1.attach_pb2 import ChannelReady, MakeQueues
from ranklink.v1.job_pb2 import JoinRequest
from ranklink.v1.types_pb2 import Channel, Queues

Opener = Callable[[list[Descriptor]], Transport]
"""Opens the native transport on a channel's descriptors."""


class Driver(Protocol):
    """Subclass it, and define `name`, `descriptor_count` and `connect`. The rest is optional.

    Each `init` makes an instance, with no arguments. That is the time to read settings.
    """

    name: ClassVar[str]
    prepares_paths: ClassVar[bool] = False
    """Whether the ends exchange data about each path. On the wire, that data is `Queues`."""
    needs_region_keys: ClassVar[bool] = False
    """Whether a peer needs keys from the native `expose` to reach a region."""
    is_local: ClassVar[bool] = False
    """Whether its bytes stay in the node's memory, and so need no encryption."""
    encrypts: ClassVar[bool] = False
    """Whether it defines `encrypt`."""
    obstacle: str = ""
    """Why this process cannot use the transport at all, with the fix."""

    def on_join(self, request: JoinRequest) -> None:
        """Reads the request before it is sent, and may add to it."""
        return

    def prepare_paths(self, request: MakeQueues) -> tuple[list[Queues], Any]:
        """Returns the data for the peer, one entry for each path, and a value for `connect`.

        The value is dropped if the channel fails or takes another transport.
        """
        return [Queues(refusal=f"{self.name} prepares no paths") for _ in request.paths], None

    def descriptor_count(self, channel: Channel) -> int:
        """How many the daemon sends. The last is the socket that carries the ready byte."""

    def connect(self, ready: ChannelReady, prepared: Any) -> Opener:
        """Runs before the peer may send. `ready.queues` is the peer's data."""

    def connecting(self, prepared: Any) -> Future[None] | None:
        """What `connect` has left to another thread, if anything. The ready byte waits for it."""
        return None

    def reconnect(self, channel: Channel, paths: list[int], sockets: list[Descriptor]) -> Transport:
        """For a channel that heals: opens its next connection, on the paths with these indexes."""
        raise Unavailable(f"the transport {self.name} does not heal")

    def encrypt(
        self, channel: Channel, paths: list[int], sockets: list[Descriptor], key: bytes
    ) -> TlsConnection:
        """For an encrypted channel: begins a connection, on the paths with these indexes."""
        raise Unavailable(f"the transport {self.name} has no encryption")

    def keep_alive(self, descriptors: list[Descriptor], node_timeout: float) -> bool:
        """Makes a dead connection show in `Worker.silent_channels`. False if none ever will."""
        return False

    def is_path_report(self, lost: int) -> bool:
        """Whether a report from the transport with these bits is for `on_paths_lost`."""
        return lost != 0

    def on_paths_lost(self, channel: Channel, lost: int, reason: str) -> str:
        """Marks the paths whose bits are set in `lost`, and returns a note for the user."""
        return reason

    def close(self) -> None:
        """Follows the end of the rank's last channel. It may wait briefly."""
        return

    def device_path(self, channel: Channel) -> str:
        """How the bytes of device buffers travel at present."""
        return "staged"

    @staticmethod
    def display_name(channel: Channel) -> str:
        """What `ranklink channels` shows as the transport."""
        return channel.transport
