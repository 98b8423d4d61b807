"""TCP. The daemon sends a connected socket for each path."""

import socket

from ranklink import _native
from ranklink._channels.drivers.interface import Driver, Opener
from ranklink.v1.attach_pb2 import ChannelReady
from ranklink.v1.types_pb2 import Channel

# Fractions of node_timeout. Probes start before _liveness/silent_connections.py looks for them.
_KEEPALIVE_AFTER = 0.2
_KEEPALIVE_INTERVAL = 0.1
# Linux's limits. With the most probes, the kernel does not give up before the library does.
_MAX_PROBES, _MAX_KEEPALIVE_SECONDS = 127, 32767


class Tcp(Driver):
    name = "tcp"
    encrypts = True

    def descriptor_count(self, channel: Channel) -> int:
        return len(channel.paths) or 1

    def connect(self, ready: ChannelReady, prepared: None) -> Opener:
        weights = [path.weight for path in ready.channel.paths[:]] or [1]
        return lambda sockets: _native.open_tcp(list(zip(sockets, weights, strict=True)))

    def reconnect(
        self, channel: Channel, paths: list[int], sockets: list[_native.Descriptor]
    ) -> _native.Transport:
        return _native.open_tcp(_rails(channel, paths, sockets))

    def encrypt(
        self, channel: Channel, paths: list[int], sockets: list[_native.Descriptor], key: bytes
    ) -> _native.TlsConnection:
        return _native.TlsConnection(_rails(channel, paths, sockets), key, channel.role == "server")

    def is_path_report(self, lost: int) -> bool:
        return True

    @staticmethod
    def display_name(channel: Channel) -> str:
        return "tcp+tls" if channel.encrypted else "tcp"

    def on_paths_lost(self, channel: Channel, lost: int, reason: str) -> str:
        for index, path in enumerate(channel.paths):
            path.is_lost = bool(lost >> index & 1)
        rails = [f"{p.local.address} to {p.remote.address}" for p in channel.paths if p.is_lost]
        without = f", without the rail from {' or from '.join(rails)}" if rails else ""
        return f"connected to rank {channel.peer} again{without}: {reason}"

    def keep_alive(self, descriptors: list[_native.Descriptor], node_timeout: float) -> bool:
        """Has the kernel probe idle connections, which would otherwise never be found dead."""
        idle, interval = (
            min(max(int(fraction * node_timeout), 1), _MAX_KEEPALIVE_SECONDS)
            for fraction in (_KEEPALIVE_AFTER, _KEEPALIVE_INTERVAL)
        )
        for descriptor in descriptors:
            connection = socket.socket(
                socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor.fileno()
            )
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _MAX_PROBES)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            finally:
                connection.detach()
        return True


def _rails(
    channel: Channel, paths: list[int], sockets: list[_native.Descriptor]
) -> list[tuple[_native.Descriptor, int]]:
    return list(zip(sockets, (channel.paths[index].weight for index in paths), strict=True))
