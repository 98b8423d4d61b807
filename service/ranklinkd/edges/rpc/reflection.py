"""gRPC's reflection service, with limits on the size of a request and the time that it takes."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from ranklink.errors import Error, Unavailable
from ranklinkd.edges.rpc import statuses
from ranklinkd.edges.rpc.calls import Context, read_small


def _describe_v1() -> str:
    """grpcio-reflection has only v1alpha. v1 is the same protocol under another name."""
    alpha = descriptor_pb2.FileDescriptorProto()
    ServerReflectionRequest.DESCRIPTOR.file.CopyToProto(alpha)
    alpha.ClearField("options")
    v1 = text_format.Parse(str(alpha).replace("v1alpha", "v1"), type(alpha)())
    descriptor_pool.Default().AddSerializedFile(v1.SerializeToString())
    return f"{v1.package}.{v1.service[0].name}"


_NAMES = _describe_v1(), reflection.SERVICE_NAME


def add_reflection(server: grpc.aio.Server, services: list[str]) -> None:
    servicer: Any = reflection.aio.ReflectionServicer([*services, *_NAMES])

    async def serve(_: object, context: Context) -> AsyncIterator[Any]:
        async for response in servicer.ServerReflectionInfo(_requests(context), context):
            yield response

    handler: grpc.RpcMethodHandler[bytes, Any] = grpc.stream_stream_rpc_method_handler(
        serve, response_serializer=ServerReflectionResponse.SerializeToString
    )
    methods = {"ServerReflectionInfo": handler}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(name, methods) for name in _NAMES]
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
