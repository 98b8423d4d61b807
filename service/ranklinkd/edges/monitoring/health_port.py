"""The TCP port that serves gRPC health checks, and nothing else.

At its limit gRPC would refuse the newest connection, so idle connections could lock probes out. The
daemon therefore accepts connections itself, and relays them to a gRPC server on a Unix socket.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

import grpc

from ranklinkd.core.records.values import Address
from ranklinkd.edges.monitoring.grpc_health import STOP_GRACE, add_health, queue_options
from ranklinkd.edges.monitoring.health import Health
from ranklinkd.edges.monitoring.probe_connections import ProbeConnection, ProbeConnections
from ranklinkd.edges.network import sockets
from ranklinkd.edges.rpc import compression
from ranklinkd.edges.runtime.tasks import Tasks

MAX_CONNECTIONS = 256

_NAME = "the health port"
_STREAMS = 8
_HANDSHAKE_SECONDS = 2
_READ_BYTES = 4096
_OPTIONS = [
    ("grpc.max_receive_message_length", 1024),
    compression.SERVER_OPTION,
    ("grpc.max_concurrent_streams", _STREAMS),
    ("grpc.server_handshake_timeout_ms", 1000 * _HANDSHAKE_SECONDS),
    ("grpc.max_connection_idle_ms", 10_000),
    *queue_options(2 * _STREAMS * MAX_CONNECTIONS),
]


@asynccontextmanager
async def serve_health(
    address: Address, inner: Path, health: Health, tasks: Tasks, on_rejected: Callable[[], None]
) -> AsyncIterator[Address]:
    """Yields the address that was bound. Raises Unavailable."""
    with sockets.listen(address) as listener:
        server = grpc.aio.server(options=_OPTIONS)
        add_health(server, health)
        server.add_insecure_port(f"unix:{quote(bytes(inner))}")
        inner.chmod(0o600)
        await server.start()
        tasks.spawn(health.watch_grpc_listener(inner))
        probes = ProbeConnections(MAX_CONNECTIONS, tasks, partial(_relay, inner), on_rejected)
        try:
            with closing(probes.fill_from(listener, _NAME)):
                yield Address(address.host, listener.getsockname()[1])
        finally:
            await server.stop(grace=STOP_GRACE)
            # The relays must still pass the final status on to Watch calls.
            if relays := [task for probe, task in probes.serving.items() if probe.has_sent]:
                await asyncio.wait(relays, timeout=STOP_GRACE)


async def _relay(inner: Path, probe: ProbeConnection) -> None:
    loop, outer = asyncio.get_running_loop(), probe.connection
    with suppress(OSError):
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            first = await loop.sock_recv(outer, _READ_BYTES)
        if not first:
            return
        probe.has_sent = True
        outer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as server:
            server.connect(bytes(inner))
            server.send(first)
            async with asyncio.TaskGroup() as group:
                requests = group.create_task(_copy(outer, server))
                await _copy(server, outer)
                requests.cancel()


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await loop.sock_recv(source, _READ_BYTES):
            await loop.sock_sendall(sink, data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
