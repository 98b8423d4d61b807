"""/healthz, /readyz and /metrics. The event loop answers, so a stalled daemon fails its probes."""

import asyncio
import re
import socket
from contextlib import suppress
from http import HTTPStatus

from ranklinkd.core.records.values import Address
from ranklinkd.edges.monitoring import metrics
from ranklinkd.edges.monitoring.health import Health
from ranklinkd.edges.monitoring.metrics import Metrics
from ranklinkd.edges.monitoring.probe_connections import ProbeConnection, ProbeConnections
from ranklinkd.edges.network import sockets
from ranklinkd.edges.runtime.tasks import Tasks

LARGEST_REQUEST = 8192
MOST_CONNECTIONS = 128
DEADLINE = 5.0

_REQUEST_LINE = re.compile(rb"([A-Z]+) (/[^ ?]*)(?:\?[^ ]*)? HTTP/1\.[01]\r?\n")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_PLAIN = "text/plain; charset=utf-8"


class HttpProbes:
    """One request on each connection."""

    def __init__(self, address: Address, tasks: Tasks, health: Health, meter: Metrics) -> None:
        """Raises Unavailable."""
        self._health = health
        self._metrics = meter
        slots = ProbeConnections(MOST_CONNECTIONS, tasks, self._serve, meter.on_rejected_probe)
        listener = sockets.listen(address)
        self.address = Address(*listener.getsockname()[:2])
        self._acceptor = slots.fill_from(listener)

    def close(self) -> None:
        self._acceptor.close()

    async def _serve(self, slot: ProbeConnection) -> None:
        connection = slot.connection
        try:
            async with asyncio.timeout(DEADLINE):
                if head := await _read_head(connection):
                    slot.has_spoken = True
                    response = await self._respond(head)
                    await asyncio.get_running_loop().sock_sendall(connection, response)
                    await _finish(connection)
        except OSError:
            self._metrics.on_rejected_probe()

    async def _respond(self, head: bytes) -> bytes:
        if len(head) > LARGEST_REQUEST:
            return self._refuse(
                HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
                f"a request may have {LARGEST_REQUEST} bytes",
            )
        request = _REQUEST_LINE.match(head)
        if request is None:
            return self._refuse(HTTPStatus.BAD_REQUEST, "this port speaks plain HTTP/1")
        method, path = request.groups()
        if method not in (b"GET", b"HEAD"):
            return self._refuse(HTTPStatus.METHOD_NOT_ALLOWED, "use GET or HEAD")
        status, kind, body = await self._resource(path)
        return _head(status, kind, body) + (body if method == b"GET" else b"")

    async def _resource(self, path: bytes) -> tuple[HTTPStatus, str, bytes]:
        if path == b"/metrics":
            return HTTPStatus.OK, metrics.CONTENT_TYPE, await self._metrics.scrape()
        if path not in (b"/healthz", b"/readyz"):
            return HTTPStatus.NOT_FOUND, _PLAIN, b"try /healthz, /readyz or /metrics\n"
        problems = self._health.problems if path == b"/healthz" else self._health.obstacles
        status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
        lines = [*(problems or ["ok"]), *(f"warning: {text}" for text in self._health.warnings())]
        return status, _PLAIN, "".join(f"{line}\n" for line in lines).encode()

    def _refuse(self, status: HTTPStatus, text: str) -> bytes:
        self._metrics.on_rejected_probe()
        body = f"{text}\n".encode()
        return _head(status, _PLAIN, body) + body


async def _read_head(connection: socket.socket) -> bytes:
    """Stops early at what is too long, or is plainly not HTTP."""
    loop, head = asyncio.get_running_loop(), b""
    while part := await loop.sock_recv(connection, LARGEST_REQUEST + 1 - len(head)):
        head += part
        if len(head) > LARGEST_REQUEST or _END_OF_HEAD.search(head) or not head[:1].isupper():
            break
    return head


async def _finish(connection: socket.socket) -> None:
    """Closing with input unread would reset the connection, and the answer could be lost."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
        await asyncio.get_running_loop().sock_recv(connection, 8 * LARGEST_REQUEST)


def _head(status: HTTPStatus, kind: str, body: bytes) -> bytes:
    return (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {kind}\r\n"
        f"Content-Length: {len(body)}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n"
    ).encode()
