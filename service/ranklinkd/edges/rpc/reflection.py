"""gRPC's reflection service, with limits on the size of a request and the time that it takes."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from ranklink.errors import Error, Unavailable
from ranklinkd.edges.rpc import statuses
from ranklinkd.edges.rpc.calls import Context, read_small


def add_reflection(server: grpc.aio.Server, services: list[str]) -> None:
    servicer: Any = reflection.aio.ReflectionServicer([*services, reflection.SERVICE_NAME])

    async def serve(_: object, context: Context) -> AsyncIterator[Any]:
        async for response in servicer.ServerReflectionInfo(_requests(context), context):
            yield response

    handler: grpc.RpcMethodHandler[bytes, Any] = grpc.stream_stream_rpc_method_handler(
        serve, response_serializer=ServerReflectionResponse.SerializeToString
    )
    methods = {"ServerReflectionInfo": handler}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, methods)]
    )


async def _requests(context: Context) -> AsyncIterator[ServerReflectionRequest]:
    try:
        while request := await read_small(ServerReflectionRequest, context):
            yield request
    except Unavailable:
        # An idle stream ends here. Its client opens another when it needs one.
        return
    except Error as error:
        await statuses.abort(context, error)
