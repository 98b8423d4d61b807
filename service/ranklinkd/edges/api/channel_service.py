"""ChannelService. Its reference is the comments in protos/ranklink/v1/channel.proto."""

# ruff: noqa: N802

from ranklink.v1 import channel_pb2
from ranklinkd.core import views
from ranklinkd.core.records import events
from ranklinkd.edges.api import requests, responses
from ranklinkd.edges.api.service import Service
from ranklinkd.edges.rpc.calls import Call
from ranklinkd.wire import codec


class ChannelService(Service):
    async def Listen(
        self, request: channel_pb2.ListenRequest, call: Call
    ) -> channel_pb2.ListenResponse:
        endpoint = requests.endpoint("listen", "endpoint", request.endpoint)
        command = events.Listen(request.lease, endpoint, request.release)
        return channel_pb2.ListenResponse(**codec.encode(await self._runner.start_call(command)))

    async def CreateChannels(
        self, request: channel_pb2.CreateChannelsRequest, call: Call
    ) -> list[bytes]:
        specs = await call.run(requests.specs(request.channels))
        timeout = requests.timeout("create_channel", request)
        created = await self._runner.start_call(
            events.CreateChannels(request.lease, specs, timeout, request.brief)
        )
        return await call.run(responses.created(call, created))

    async def DestroyChannels(
        self, request: channel_pb2.DestroyChannelsRequest, call: Call
    ) -> channel_pb2.DestroyChannelsResponse:
        timeout = requests.timeout("destroy", request)
        ids = await call.run(codec.unpack_all(str, request.channel_ids))
        await self._runner.start_call(events.DestroyChannels(request.lease, ids, timeout))
        return channel_pb2.DestroyChannelsResponse()

    async def UpdateMemory(
        self, request: channel_pb2.UpdateMemoryRequest, call: Call
    ) -> channel_pb2.UpdateMemoryResponse:
        timeout = requests.timeout("update_mem", request)
        updates = await call.run(requests.updates(request.updates))
        versions = await self._runner.start_call(
            events.UpdateMemory(request.lease, updates, timeout)
        )
        return channel_pb2.UpdateMemoryResponse(versions=versions)

    async def ListChannels(
        self, request: channel_pb2.ListChannelsRequest, call: Call
    ) -> list[bytes]:
        node, viewer = self._runner.node, self._viewer(call, request.lease)
        reports = views.channels(node, viewer, node.jobs.leases.get(request.lease), request.job)
        return await call.run(responses.channels(call, reports))

    async def ListEndpointPairs(
        self, request: channel_pb2.ListEndpointPairsRequest, call: Call
    ) -> list[bytes]:
        reports = views.pairs(self._runner.node.jobs.lease(request.lease))
        return await call.run(responses.pairs(call, reports))

    async def CloseEndpointPair(
        self, request: channel_pb2.CloseEndpointPairRequest, call: Call
    ) -> channel_pb2.CloseEndpointPairResponse:
        local, remote = requests.endpoint_pair("close", request)
        timeout = requests.timeout("close", request)
        await self._runner.start_call(
            events.CloseEndpointPair(request.lease, request.peer, local, remote, timeout)
        )
        return channel_pb2.CloseEndpointPairResponse()
