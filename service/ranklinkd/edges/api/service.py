"""The base class of the services: finds the caller, admits the call and parses its request.

Each method is registered with gRPC as taking a stream of bytes, so that nothing is read before the
call is admitted. Clients cannot tell the difference.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from ranklink import errors
from ranklinkd.core.limits import ID_BYTES
from ranklinkd.core.records.values import Caller, Viewer
from ranklinkd.edges.ranks.attach import Attach
from ranklinkd.edges.rpc import statuses
from ranklinkd.edges.rpc.calls import Call, Calls, Context
from ranklinkd.edges.rpc.parsing import RequestParser
from ranklinkd.edges.runtime.runner import Stopping
from ranklinkd.wire import pieces

_TOKEN_KEY = "ranklink-token"
_SMALL_KEY = "ranklink-small"
# These never wait, and refusing them would end a lease or keep one from ending.
_NEVER_REFUSED = ("Renew", "Leave")
_NEED_LEASE = ("CreateChannels", "DestroyChannels", "UpdateMemory")
_MAY_BE_LARGE = (*_NEED_LEASE, "Join", "Restore", "DescribeTable", "PlanLinks")
# The name by which error messages call each method.
_OPERATIONS = {
    "Join": "join",
    "Restore": "restore",
    "Vote": "vote",
    "CreateChannels": "create_channel",
    "DestroyChannels": "destroy",
    "UpdateMemory": "update_mem",
}


class Service:
    """A method takes its request and the Call. It returns a message, or the pieces of one."""

    def __init__(self, in_flight: Calls, attach: Attach) -> None:
        self._calls = in_flight
        self._runner = in_flight.runner
        self._attach = attach

    def add_to(self, server: grpc.aio.Server, descriptor: ServiceDescriptor) -> None:
        handlers = {each.name: self._handler(each) for each in descriptor.methods}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(descriptor.full_name, handlers)]
        )

    def _handler(self, method: MethodDescriptor) -> "grpc.RpcMethodHandler[bytes, bytes]":
        serve = getattr(self, method.name)

        async def unary(_: object, context: Context) -> Any:
            async with self._serving(method.name, context) as call:
                answer = await serve(await self._request(method, call, context), call)
                if isinstance(answer, Message):
                    return answer.SerializeToString()
                return b"".join(answer)

        async def stream(_: object, context: Context) -> Any:
            async def write(response: bytes) -> None:
                await context.write(response)
                self._calls.on_progress()

            async with self._serving(method.name, context) as call:
                await serve(await self._request(method, call, context), call, write)

        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.stream_unary_rpc_method_handler(unary)

    @asynccontextmanager
    async def _serving(self, name: str, context: Context) -> AsyncIterator[Call]:
        try:
            yield self._admit(name, context)
            return
        except errors.Error as error:
            # gRPC keeps the error in a reference cycle, where a traceback would keep the request.
            failure = error.reworded(str(error))
            error.__traceback__ = None
        except Stopping:
            failure = None
        if failure:
            self._runner.on_error(failure)
            await statuses.abort(context, failure)
        # With no Fault, clients treat this as a lost connection.
        await statuses.end(context, grpc.StatusCode.UNAVAILABLE, "the daemon is stopping")

    def _admit(self, name: str, context: Context) -> Call:
        token, caller = _metadata(context, _TOKEN_KEY), None
        if token is not None and name not in _NEVER_REFUSED:
            caller = self._attach.caller(token)
        call = Call(self._calls, _OPERATIONS.get(name, name), token, caller)
        self._calls.admit(call, context, is_counted=name not in _NEVER_REFUSED)
        return call

    async def _request(self, method: MethodDescriptor, call: Call, context: Context) -> Message:
        if method.name in _MAY_BE_LARGE and not _metadata(context, _SMALL_KEY):
            async with self._calls.upload(call, context) as data:
                return await self._parse(method, call, data)
        return await self._parse(method, call, await self._calls.read(call, context))

    async def _parse(self, method: MethodDescriptor, call: Call, data: bytes | None) -> Message:
        request = GetMessageClass(method.input_type)()
        try:
            if data is None:
                raise DecodeError
            if method.name in _NEED_LEASE:
                self._check_lease(memoryview(data))
            await call.run(
                RequestParser(call, self._runner.node.limits).parse(request, memoryview(data))
            )
        except DecodeError:
            text = f"{method.name}: the request is not a {method.input_type.full_name}"
            raise errors.InvalidArgument(text) from None
        return request

    def _check_lease(self, data: memoryview) -> None:
        """Refuses an unknown lease before a large batch is parsed. Encoders write it first."""
        first = next(pieces.spans(data), None)
        if first and first.number == 1:
            lease = data[first.body : first.end][: ID_BYTES + 1]
            self._runner.node.jobs.lease(str(lease, "utf-8", "replace"))

    def _caller(self, call: Call) -> Caller | None:
        return None if call.token is None else self._attach.caller(call.token)

    def _viewer(self, call: Call, lease_id: str) -> Viewer:
        generation = self._runner.node.jobs.lease(lease_id).generation.id if lease_id else ""
        caller = self._caller(call)
        if caller is None:
            return Viewer(generation=generation)
        return Viewer(caller.uid, sees_all=caller.uid in (0, os.geteuid()), generation=generation)


def _metadata(context: Context, key: str) -> str | None:
    return next((str(v) for k, v in context.invocation_metadata() or () if k == key), None)
