"""/healthz, /readyz and /metrics. The event loop answers, so a stalled daemon fails its probes."""

import asyncio
import socket
from contextlib import suppress
from http import HTTPStatus

import h11

from ranklinkd.core.records.values import Address
from ranklinkd.edges.monitoring import metrics
from ranklinkd.edges.monitoring.health import Health
from ranklinkd.edges.monitoring.metrics import Metrics
from ranklinkd.edges.monitoring.probe_connections import ProbeConnection, ProbeConnections
from ranklinkd.edges.network import sockets
from ranklinkd.edges.runtime.tasks import Tasks

MAX_REQUEST_BYTES = 8192
MAX_CONNECTIONS = 128
DEADLINE = 5.0

_PLAIN = "text/plain; charset=utf-8"
_REFUSALS = {
    HTTPStatus.BAD_REQUEST: "this port speaks plain HTTP/1",
    HTTPStatus.METHOD_NOT_ALLOWED: "use GET or HEAD",
    HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE: f"a request may have {MAX_REQUEST_BYTES} bytes",
}


class HttpProbes:
    """One request on each connection."""

    def __init__(self, address: Address, tasks: Tasks, health: Health, counters: Metrics) -> None:
        """Raises Unavailable."""
        self._health = health
        self._metrics = counters
        probes = ProbeConnections(MAX_CONNECTIONS, tasks, self._serve, counters.on_rejected_probe)
        listener = sockets.listen(address)
        self.address = Address(*listener.getsockname()[:2])
        self._acceptor = probes.fill_from(listener)

    def close(self) -> None:
        self._acceptor.close()

    async def _serve(self, probe: ProbeConnection) -> None:
        connection = probe.connection
        try:
            async with asyncio.timeout(DEADLINE):
                if request := await _read_request(connection):
                    probe.has_sent = True
                    response = await self._respond(request)
                    await asyncio.get_running_loop().sock_sendall(connection, response)
                    await _finish(connection)
        except OSError:
            self._metrics.on_rejected_probe()

    async def _respond(self, request: h11.Request | HTTPStatus) -> bytes:
        if isinstance(request, HTTPStatus):
            self._metrics.on_rejected_probe()
            return _response(request, _PLAIN, f"{_REFUSALS[request]}\n".encode())
        resource = await self._resource(request.target.partition(b"?")[0])
        return _response(*resource, has_body=request.method == b"GET")

    async def _resource(self, path: bytes) -> tuple[HTTPStatus, str, bytes]:
        if path == b"/metrics":
            return HTTPStatus.OK, metrics.CONTENT_TYPE, await self._metrics.scrape()
        if path not in (b"/healthz", b"/readyz"):
            return HTTPStatus.NOT_FOUND, _PLAIN, b"try /healthz, /readyz or /metrics\n"
        problems = self._health.problems if path == b"/healthz" else self._health.unready_reasons
        status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
        lines = [*(problems or ["ok"]), *(f"warning: {text}" for text in self._health.warnings())]
        return status, _PLAIN, "".join(f"{line}\n" for line in lines).encode()


async def _read_request(connection: socket.socket) -> h11.Request | HTTPStatus | None:
    """The request, the status that refuses it, or None if the client sent nothing."""
    loop, data = asyncio.get_running_loop(), b""
    while part := await loop.sock_recv(connection, MAX_REQUEST_BYTES + 1 - len(data)):
        data += part
        if request := _parse(data):
            return request
    # `echo GET /healthz HTTP/1.0 | nc -N` sends no blank line.
    return _parse(data + b"\r\n\r\n") if data else None


def _parse(data: bytes) -> h11.Request | HTTPStatus | None:
    """None if the headers are incomplete."""
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_REQUEST_BYTES)
    # h11 demands a Host header of HTTP/1.1, and hand-written probes often leave it out.
    parser.receive_data(data.replace(b" HTTP/1.1", b" HTTP/1.0", 1))
    try:
        request = parser.next_event()
    except h11.RemoteProtocolError as error:
        status = HTTPStatus(error.error_status_hint)
        return status if status in _REFUSALS else HTTPStatus.BAD_REQUEST
    if not isinstance(request, h11.Request):
        return None
    if request.http_version != b"1.0":
        return HTTPStatus.BAD_REQUEST
    return request if request.method in (b"GET", b"HEAD") else HTTPStatus.METHOD_NOT_ALLOWED


async def _finish(connection: socket.socket) -> None:
    """Closing with input unread would reset the connection, and the answer could be lost."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
        await asyncio.get_running_loop().sock_recv(connection, 8 * MAX_REQUEST_BYTES)


def _response(status: HTTPStatus, kind: str, body: bytes, *, has_body: bool = True) -> bytes:
    headers = [("Content-Type", kind), ("Content-Length", str(len(body))), ("Allow", "GET, HEAD")]
    headers.append(("Connection", "close"))
    head = h11.Response(status_code=status, reason=status.phrase, headers=headers)
    return h11.Connection(h11.SERVER).send(head) + (body if has_body else b"")
