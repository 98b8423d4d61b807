"""The public API. Its reference is the comments in protos/ranklink/v1."""

# ruff: noqa: N802

import time
from typing import NamedTuple

from ranklink.errors import InvalidArgument
from ranklink.v1 import channel_pb2, job_pb2
from ranklinkd import codec
from ranklinkd.core import views
from ranklinkd.core.limits import Limits
from ranklinkd.core.records import events
from ranklinkd.core.records.values import HostAddress, Placement
from ranklinkd.core.work import Steps
from ranklinkd.edges import answers, interfaces, requests
from ranklinkd.edges.attach import Attach
from ranklinkd.edges.calls import Call, Calls
from ranklinkd.edges.roots import Roots
from ranklinkd.edges.rpc import Service
from ranklinkd.edges.tables import Tables
from ranklinkd.topology import RankTable


class _Seat(NamedTuple):
    """All that a Join keeps of its rank table while it waits."""

    world_size: int
    root: str
    digest: str = ""
    placement: Placement = Placement()


class JobService(Service):
    def __init__(self, calls: Calls, attach: Attach, tables: Tables, roots: Roots) -> None:
        super().__init__(calls, attach)
        self._tables = tables
        self._roots = roots

    async def Join(self, request: job_pb2.JoinRequest, call: Call) -> list[bytes]:
        timeout = requests.timeout("join", request)
        deadline = time.monotonic() + timeout
        ttl = requests.lease_ttl("join", request)
        seat = await self._seat(request, call)
        # The ranks that waited for one table must not all go on in one turn of the loop.
        machine = await call.run(_addresses())
        root = await self._roots.locate(seat.root, timeout, machine)
        join = events.Join(
            # Looked up after the waits above, during which the process may have died.
            caller=self._caller(call),
            job=request.job,
            secret=request.secret,
            rank=request.rank,
            world_size=seat.world_size,
            table=seat.digest,
            root=root,
            interfaces=machine,
            lease_ttl=ttl,
            timeout=deadline - time.monotonic(),
            request_id=request.request_id,
            placement=seat.placement,
            narrowing=requests.narrowing(request),
        )
        joined = await self._driver.start_call(join)
        # The job's ranks share a lane, so that only the first encodes the roster.
        lane = joined.roster.generation
        return await self._driver.turns.start(call.user, lane, answers.joined(joined))

    async def _seat(self, request: job_pb2.JoinRequest, call: Call) -> _Seat:
        if not call.files.get("rank_table"):
            call.drop_files()
            return _Seat(request.world_size, request.root)
        table = await self._tables.read(call)
        if request.world_size not in (0, table.world_size):
            expected = f"{table.world_size}, the number of ranks in the rank table"
            raise InvalidArgument.of("join", "world_size", request.world_size, expected)
        placement = _placement(table, request.rank)
        return _Seat(table.world_size, _root(request.root, table), table.digest, placement)

    async def Restore(self, request: job_pb2.RestoreRequest, call: Call) -> job_pb2.RestoreResponse:
        # Another node may allow more than this one does.
        most_mates = max(self._driver.node.limits.max_ranks_per_user, Limits().max_ranks_per_user)
        restore = await call.run(requests.restore(request, self._caller(call), most_mates))
        # The process may have died meanwhile.
        self._caller(call)
        return job_pb2.RestoreResponse(lease_ttl=await self._driver.start_call(restore))

    async def Renew(self, request: job_pb2.RenewRequest, call: Call) -> job_pb2.RenewResponse:
        ttl = await self._driver.start_call(events.Renew(request.lease))
        return job_pb2.RenewResponse(lease_ttl=ttl)

    async def Leave(self, request: job_pb2.LeaveRequest, call: Call) -> job_pb2.LeaveResponse:
        error = requests.fault(request.fault) if request.HasField("fault") else None
        await self._driver.start_call(events.Leave(request.lease, error))
        return job_pb2.LeaveResponse()


def _addresses() -> Steps[tuple[HostAddress, ...]]:
    yield
    return interfaces.addresses()


def _placement(table: RankTable, rank: int) -> Placement:
    if rank >= table.world_size:
        return Placement()
    hosts = tuple(filter(None, [table.host_ip(rank)]))
    pod = table.server_of(rank).pod or ""
    return Placement(table.interfaces(rank), hosts, table.host_port(rank) or 0, pod=pod)


def _root(named: str, table: RankTable) -> str:
    if len(table.servers) == 1:
        return ""
    if root := named or table.root_host:
        return root
    raise InvalidArgument(
        f"join: the rank table has {len(table.servers)} servers, but no host_ip for rank 0's; "
        "add one, or name that host in `root`, RANKLINK_ROOT or MASTER_ADDR"
    )


class ChannelService(Service):
    async def Listen(
        self, request: channel_pb2.ListenRequest, call: Call
    ) -> channel_pb2.ListenResponse:
        endpoint = requests.endpoint("listen", "endpoint", request.endpoint)
        command = events.Listen(request.lease, endpoint, request.release)
        return channel_pb2.ListenResponse(**codec.encode(await self._driver.start_call(command)))

    async def CreateChannels(
        self, request: channel_pb2.CreateChannelsRequest, call: Call
    ) -> list[bytes]:
        specs = await call.run(requests.specs(request.channels))
        timeout = requests.timeout("create_channel", request)
        created = await self._driver.start_call(
            events.CreateChannels(request.lease, specs, timeout, request.brief)
        )
        return await call.run(answers.created(call, created))

    async def DestroyChannels(
        self, request: channel_pb2.DestroyChannelsRequest, call: Call
    ) -> channel_pb2.DestroyChannelsResponse:
        timeout = requests.timeout("destroy", request)
        ids = await call.run(codec.unpack_all(str, request.channel_ids))
        await self._driver.start_call(events.DestroyChannels(request.lease, ids, timeout))
        return channel_pb2.DestroyChannelsResponse()

    async def UpdateMemory(
        self, request: channel_pb2.UpdateMemoryRequest, call: Call
    ) -> channel_pb2.UpdateMemoryResponse:
        timeout = requests.timeout("update_mem", request)
        updates = await call.run(requests.updates(request.updates))
        versions = await self._driver.start_call(
            events.UpdateMemory(request.lease, updates, timeout)
        )
        return channel_pb2.UpdateMemoryResponse(versions=versions)

    async def ListChannels(
        self, request: channel_pb2.ListChannelsRequest, call: Call
    ) -> list[bytes]:
        node, viewer = self._driver.node, self._viewer(call, request.lease)
        reports = views.channels(node, viewer, node.jobs.leases.get(request.lease), request.job)
        return await call.run(answers.channels(call, reports))

    async def ListEndpointPairs(
        self, request: channel_pb2.ListEndpointPairsRequest, call: Call
    ) -> list[bytes]:
        reports = views.pairs(self._driver.node.jobs.lease(request.lease))
        return await call.run(answers.pairs(call, reports))

    async def CloseEndpointPair(
        self, request: channel_pb2.CloseEndpointPairRequest, call: Call
    ) -> channel_pb2.CloseEndpointPairResponse:
        local, remote = requests.endpoint_pair("close", request)
        timeout = requests.timeout("close", request)
        await self._driver.start_call(
            events.CloseEndpointPair(request.lease, request.peer, local, remote, timeout)
        )
        return channel_pb2.CloseEndpointPairResponse()
