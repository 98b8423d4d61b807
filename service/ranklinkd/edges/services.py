"""The public API. Its reference is the comments in protos/ranklink/v1."""

# ruff: noqa: N802

import time

from ranklink.errors import InvalidArgument
from ranklink.v1 import (
    channel_pb2,
    channel_pb2_grpc,
    job_pb2,
    job_pb2_grpc,
)
from ranklinkd import codec, rosters
from ranklinkd.core import events, views
from ranklinkd.core.values import Placement
from ranklinkd.edges import interfaces, requests
from ranklinkd.edges.attach import Attach
from ranklinkd.edges.driver import Driver
from ranklinkd.edges.roots import Roots
from ranklinkd.edges.rpc import Context, Service, rpc
from ranklinkd.edges.tables import Tables
from ranklinkd.topology import RankTable


class JobService(Service, job_pb2_grpc.JobServiceServicer):
    def __init__(self, driver: Driver, attach: Attach, tables: Tables, roots: Roots) -> None:
        super().__init__(driver, attach)
        self._tables = tables
        self._roots = roots

    @rpc
    async def Join(self, request: job_pb2.JoinRequest, context: Context) -> job_pb2.JoinResponse:
        timeout = requests.timeout("join", request)
        deadline = time.monotonic() + timeout
        ttl = requests.lease_ttl("join", request)
        table = None
        if request.rank_table:
            table = await self._tables.read(request.rank_table, request.topology)
        if table and request.world_size not in (0, table.world_size):
            expected = f"{table.world_size}, the number of ranks in the rank table"
            raise InvalidArgument.of("join", "world_size", request.world_size, expected)
        root = await self._roots.locate(_root(request.root, table), timeout)
        join = events.Join(
            # Looked up after the waits above, during which the process may have died.
            caller=self._caller(context),
            job=request.job,
            secret=request.secret,
            rank=request.rank,
            world_size=table.world_size if table else request.world_size,
            table=table.digest if table else "",
            root=root,
            interfaces=interfaces.addresses(),
            lease_ttl=ttl,
            timeout=deadline - time.monotonic(),
            request_id=request.request_id,
            placement=_placement(table, request.rank),
            narrowing=requests.narrowing(request),
        )
        joined = await self._driver.start_call(join)
        response = job_pb2.JoinResponse(lease=joined.lease, lease_ttl=joined.lease_ttl)
        response.roster.MergeFromString(rosters.packed(joined.roster))
        return response

    @rpc
    async def Restore(
        self, request: job_pb2.RestoreRequest, context: Context
    ) -> job_pb2.RestoreResponse:
        restore = events.Restore(
            caller=self._caller(context),
            lease=request.lease,
            roster=requests.roster(request.roster),
            rank=request.rank,
            secret=request.secret,
            channels=tuple(map(requests.held_channel, request.channels)),
            departures=tuple(
                (gone.rank, requests.fault(gone.fault)) for gone in request.departures
            ),
            lease_ttl=requests.lease_ttl("restore", request),
        )
        return job_pb2.RestoreResponse(lease_ttl=await self._driver.start_call(restore))

    @rpc
    async def Renew(self, request: job_pb2.RenewRequest, context: Context) -> job_pb2.RenewResponse:
        ttl = await self._driver.start_call(events.Renew(request.lease))
        return job_pb2.RenewResponse(lease_ttl=ttl)

    @rpc
    async def Leave(self, request: job_pb2.LeaveRequest, context: Context) -> job_pb2.LeaveResponse:
        error = requests.fault(request.fault) if request.HasField("fault") else None
        await self._driver.start_call(events.Leave(request.lease, error))
        return job_pb2.LeaveResponse()


def _placement(table: RankTable | None, rank: int) -> Placement:
    if table is None or rank >= table.world_size:
        return Placement()
    hosts = tuple(filter(None, [table.host_ip(rank)]))
    pod = table.server_of(rank).pod or ""
    return Placement(table.interfaces(rank), hosts, table.host_port(rank) or 0, pod=pod)


def _root(named: str, table: RankTable | None) -> str:
    if table is None:
        return named
    if len(table.servers) == 1:
        return ""
    if root := named or table.root_host:
        return root
    raise InvalidArgument(
        f"join: the rank table has {len(table.servers)} servers, but no host_ip for rank 0's; "
        "add one, or name that host in `root`, RANKLINK_ROOT or MASTER_ADDR"
    )


class ChannelService(Service, channel_pb2_grpc.ChannelServiceServicer):
    def _check_batch(self, operation: str, size: int) -> None:
        self._driver.node.limits.check_size("max_batch", operation, "the batch's size", size)

    @rpc
    async def Listen(
        self, request: channel_pb2.ListenRequest, context: Context
    ) -> channel_pb2.ListenResponse:
        endpoint = requests.endpoint("listen", "endpoint", request.endpoint)
        command = events.Listen(request.lease, endpoint, request.release)
        return channel_pb2.ListenResponse(**codec.encode(await self._driver.start_call(command)))

    @rpc
    async def CreateChannels(
        self, request: channel_pb2.CreateChannelsRequest, context: Context
    ) -> channel_pb2.CreateChannelsResponse:
        self._check_batch("create_channel", len(request.channels))
        specs = tuple(map(requests.spec, request.channels[:]))
        timeout = requests.timeout("create_channel", request)
        created = await self._driver.start_call(
            events.CreateChannels(request.lease, specs, timeout, request.brief)
        )
        response = channel_pb2.CreateChannelsResponse()
        for channel, reused in created:
            response.channels.add(channel=codec.encode(channel), reused=reused)
        return response

    @rpc
    async def DestroyChannels(
        self, request: channel_pb2.DestroyChannelsRequest, context: Context
    ) -> channel_pb2.DestroyChannelsResponse:
        self._check_batch("destroy", len(request.channel_ids))
        timeout = requests.timeout("destroy", request)
        command = events.DestroyChannels(request.lease, tuple(request.channel_ids), timeout)
        await self._driver.start_call(command)
        return channel_pb2.DestroyChannelsResponse()

    @rpc
    async def UpdateMemory(
        self, request: channel_pb2.UpdateMemoryRequest, context: Context
    ) -> channel_pb2.UpdateMemoryResponse:
        self._check_batch("update_mem", len(request.updates))
        updates = tuple(codec.decode(events.MemoryUpdate, update) for update in request.updates)
        timeout = requests.timeout("update_mem", request)
        versions = await self._driver.start_call(
            events.UpdateMemory(request.lease, updates, timeout)
        )
        return channel_pb2.UpdateMemoryResponse(versions=versions)

    @rpc
    async def ListChannels(
        self, request: channel_pb2.ListChannelsRequest, context: Context
    ) -> channel_pb2.ListChannelsResponse:
        node, viewer = self._driver.node, self._viewer(context, request.lease)
        own = node.jobs.leases.get(request.lease)
        response = channel_pb2.ListChannelsResponse()
        for channel in views.channels(node, viewer, own, request.job):
            response.channels.add(**codec.encode(channel))
        return response

    @rpc
    async def ListEndpointPairs(
        self, request: channel_pb2.ListEndpointPairsRequest, context: Context
    ) -> channel_pb2.ListEndpointPairsResponse:
        response = channel_pb2.ListEndpointPairsResponse()
        for pair in views.pairs(self._driver.node.jobs.lease(request.lease)):
            listed = response.pairs.add(
                peer=pair.peer, local=codec.encode(pair.local), remote=codec.encode(pair.remote)
            )
            for engine, channels in pair.channels.items():
                for channel in channels:
                    listed.channels[engine].channels.add(**codec.encode(channel))
        return response

    @rpc
    async def CloseEndpointPair(
        self, request: channel_pb2.CloseEndpointPairRequest, context: Context
    ) -> channel_pb2.CloseEndpointPairResponse:
        local, remote = requests.endpoint_pair("close", request)
        timeout = requests.timeout("close", request)
        await self._driver.start_call(
            events.CloseEndpointPair(request.lease, request.peer, local, remote, timeout)
        )
        return channel_pb2.CloseEndpointPairResponse()
