"""grpc.health.v1, for api.sock and for a TCP port that serves nothing else."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from ranklink.errors import Error
from ranklinkd.edges.monitoring.health import Health
from ranklinkd.edges.rpc import statuses
from ranklinkd.edges.rpc.calls import Context, read_small

HEALTH_SERVICE = "grpc.health.v1.Health"
SERVICES = [f"ranklink.v1.{name}Service" for name in ("Job", "Channel", "Topology", "Node")]
# At a stop, calls get this long to end. Cancelling one makes gRPC log an error in its client.
STOP_GRACE = 0.5

_MAX_QUEUED_SECONDS = 24 * 3600
# Warnings travel in trailers, which clients cap at 8 KiB.
_MAX_WARNINGS = 8
_PROBLEM_KEY = "ranklink-problem-bin"
_WARNING_KEY = "ranklink-warning-bin"


def queue_options(limit: int) -> list[tuple[str, int]]:
    """By default gRPC sends a bare CANCELLED once 1,000 calls wait to be taken, or after 30 s."""
    return [
        ("grpc.server.max_pending_requests", limit),
        ("grpc.server.max_pending_requests_hard_limit", limit),
        ("grpc.server_max_unrequested_time_in_server", _MAX_QUEUED_SECONDS),
    ]


class _HealthService:
    """Unlike the stock servicer, it says what is wrong, and ends its streams at a stop."""

    def __init__(self, health: Health) -> None:
        self._health = health

    def _answer(self, service: str) -> HealthCheckResponse:
        if service and service not in SERVICES:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="NOT_SERVING" if self._health.problems else "SERVING")

    async def _request(self, context: Context) -> HealthCheckRequest:
        try:
            return await read_small(HealthCheckRequest, context) or HealthCheckRequest()
        except Error as error:
            await statuses.abort(context, error)

    async def check(self, _: object, context: Context) -> HealthCheckResponse:
        request = await self._request(context)
        answer = self._answer(request.service)
        if answer.status == HealthCheckResponse.SERVICE_UNKNOWN:
            known = ", ".join(SERVICES)
            await statuses.end(
                context, grpc.StatusCode.NOT_FOUND, f"name no service, or one of {known}"
            )
        warnings = self._health.warnings()[:_MAX_WARNINGS]
        trailers = [(_PROBLEM_KEY, text.encode()) for text in self._health.problems]
        trailers += [(_WARNING_KEY, text.encode()) for text in warnings]
        context.set_trailing_metadata(trailers)
        return answer

    async def list_all(self, _: object, context: Context) -> bytes:
        """A HealthListResponse, which the oldest grpcio-health-checking that we take lacks."""
        await self._request(context)
        return b"".join(
            _field(1, _field(1, name.encode()) + _field(2, self._answer(name).SerializeToString()))
            for name in ("", *SERVICES)
        )

    async def watch(self, _: object, context: Context) -> AsyncIterator[HealthCheckResponse]:
        request, last = await self._request(context), None
        while True:
            changed, is_final = self._health.changed, self._health.is_stopping
            if (answer := self._answer(request.service)) != last:
                yield (last := answer)
            if is_final:
                return
            await changed.wait()


def _field(number: int, value: bytes) -> bytes:
    """A length-delimited protobuf field of under 128 bytes."""
    return bytes([number << 3 | 2, len(value)]) + value


def add_health(server: grpc.aio.Server, health: Health) -> None:
    service = _HealthService(health)
    codecs = None, HealthCheckResponse.SerializeToString
    methods: dict[str, grpc.RpcMethodHandler[bytes, Any]] = {
        "List": grpc.stream_unary_rpc_method_handler(service.list_all),
        "Check": grpc.stream_unary_rpc_method_handler(service.check, *codecs),
        "Watch": grpc.stream_stream_rpc_method_handler(service.watch, *codecs),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(HEALTH_SERVICE, methods)])
