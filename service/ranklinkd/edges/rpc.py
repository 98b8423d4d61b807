"""What every RPC shares: finding out who calls, and turning errors into statuses."""

import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status

from ranklink import errors
from ranklink.v1.types_pb2 import Fault
from ranklinkd.core.values import Caller, Viewer, user_of
from ranklinkd.edges.attach import Attach
from ranklinkd.edges.driver import Driver, Stopping

Context = grpc.aio.ServicerContext[Any, Any]
S = TypeVar("S", bound="Service")
Request = TypeVar("Request")
Response = TypeVar("Response")

_TOKEN_KEY = "ranklink-token"
_DETAILS_KEY = "grpc-status-details-bin"
# These never wait, and refusing them would end a lease or keep one from ending.
_NEVER_REFUSED = ("Renew", "Leave")
_CODES = {
    errors.InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Mismatch: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Timeout: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.PeerLost: grpc.StatusCode.ABORTED,
    errors.StaleHandle: grpc.StatusCode.NOT_FOUND,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.PermissionDenied: grpc.StatusCode.PERMISSION_DENIED,
}


class Service:
    def __init__(self, driver: Driver, attach: Attach) -> None:
        self._driver = driver
        self._attach = attach

    async def abort(self, context: Context, error: errors.Error) -> NoReturn:
        self._driver.on_error(error)
        code = _CODES.get(type(error), grpc.StatusCode.UNKNOWN)
        status = _status(code, error)
        await context.abort(code, status.message, ((_DETAILS_KEY, status.SerializeToString()),))

    def _caller(self, context: Context) -> Caller | None:
        for key, value in context.invocation_metadata() or ():
            if key == _TOKEN_KEY:
                return self._attach.caller(str(value))
        return None

    @contextmanager
    def _pending(self, operation: str, request: object, context: Context) -> Iterator[None]:
        """Counts a call against its user. Callers with no token share one count."""
        caller = self._caller(context)
        if caller is None and (lease := self._driver.node.jobs.leases.get(_lease_of(request))):
            caller = lease.caller
        user, calls = user_of(caller), self._attach.calls
        self._driver.node.limits.check_quota(
            "max_pending_per_user", operation, calls[user] + 1, "calls in flight for this user"
        )
        calls[user] += 1
        try:
            yield
        finally:
            calls[user] -= 1

    def _viewer(self, context: Context, lease_id: str) -> Viewer:
        generation = self._driver.node.jobs.lease(lease_id).generation.id if lease_id else ""
        caller = self._caller(context)
        if caller is None:
            return Viewer(generation=generation)
        return Viewer(caller.uid, sees_all=caller.uid in (0, os.geteuid()), generation=generation)


def _lease_of(request: object) -> str:
    return getattr(request, "lease", "")


def rpc(
    method: Callable[[S, Request, Context], Awaitable[Response]],
) -> Callable[[S, Request, Context], Coroutine[Any, Any, Response]]:
    @functools.wraps(method)
    async def handle(self: S, request: Request, context: Context) -> Response:
        try:
            if method.__name__ in _NEVER_REFUSED:
                return await method(self, request, context)
            with self._pending(method.__name__, request, context):
                return await method(self, request, context)
        except errors.Error as error:
            return await self.abort(context, error)
        except Stopping:
            # With no Fault, it looks to clients as a lost connection does.
            return await context.abort(grpc.StatusCode.UNAVAILABLE, "the daemon is stopping")

    return handle


def add_service(server: grpc.aio.Server, descriptor: ServiceDescriptor, service: Service) -> None:
    """Unlike the generated code, it answers a malformed request with a typed error."""
    handlers = {each.name: _handler(each, service) for each in descriptor.methods}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(descriptor.full_name, handlers)]
    )


def _handler(method: MethodDescriptor, service: Service) -> "grpc.RpcMethodHandler[bytes, Any]":
    serve, kind = getattr(service, method.name), GetMessageClass(method.input_type)

    async def parse(data: bytes, context: Context) -> Message:
        try:
            return kind.FromString(data)
        except DecodeError:
            text = f"{method.name}: the request is not a {method.input_type.full_name}"
            await service.abort(context, errors.InvalidArgument(text))

    async def unary(data: bytes, context: Context) -> Any:
        return await serve(await parse(data, context), context)

    async def stream(data: bytes, context: Context) -> AsyncIterator[Any]:
        async for response in serve(await parse(data, context), context):
            yield response

    serialize = GetMessageClass(method.output_type).SerializeToString
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(stream, response_serializer=serialize)
    return grpc.unary_unary_rpc_method_handler(unary, response_serializer=serialize)


def _status(code: grpc.StatusCode, error: errors.Error) -> Status:
    fault = Fault(**error.fault_fields())
    info = ErrorInfo(
        reason=fault.cause.upper(),
        domain="ranklink",
        metadata={
            "type": fault.type,
            "cause": fault.cause,
            "ranks": ",".join(map(str, fault.ranks)),
            "node": fault.node,
        },
    )
    status = Status(code=code.value[0], message=fault.message)
    status.details.add().Pack(info)
    status.details.add().Pack(fault)
    return status
