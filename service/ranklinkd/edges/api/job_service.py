"""JobService. Its reference is the comments in protos/ranklink/v1/job.proto."""

# ruff: noqa: N802

import time
from typing import NamedTuple

from ranklink.errors import InvalidArgument
from ranklink.v1 import job_pb2
from ranklinkd.core.limits import Limits
from ranklinkd.core.records import events
from ranklinkd.core.records.values import HostAddress, Placement
from ranklinkd.core.work import Steps, finish
from ranklinkd.edges.api import requests, responses
from ranklinkd.edges.api.rank_tables import RankTables
from ranklinkd.edges.api.service import Service
from ranklinkd.edges.host import interfaces
from ranklinkd.edges.network.roots import Roots
from ranklinkd.edges.ranks.attach import Attach
from ranklinkd.edges.rpc.calls import Call, Calls
from ranklinkd.topology import RankTable
from ranklinkd.wire import codec


class _TableInfo(NamedTuple):
    """The little that a Join keeps of its rank table, so that the table is freed while it waits."""

    world_size: int
    root: str
    digest: str = ""
    placement: Placement = Placement()


class JobService(Service):
    def __init__(self, calls: Calls, attach: Attach, tables: RankTables, roots: Roots) -> None:
        super().__init__(calls, attach)
        self._tables = tables
        self._roots = roots

    async def Join(self, request: job_pb2.JoinRequest, call: Call) -> list[bytes]:
        timeout = requests.timeout("join", request)
        deadline = time.monotonic() + timeout
        ttl = requests.lease_ttl("join", request)
        info = await self._read_table(request, call)
        # Through the scheduler, so that ranks that waited for one table do not resume at once.
        machine = await call.run(_addresses())
        root = await self._roots.locate(info.root, timeout, machine)
        join = events.Join(
            # Looked up after the waits above, during which the process may have died.
            caller=self._caller(call),
            job=request.job,
            secret=request.secret,
            rank=request.rank,
            world_size=info.world_size,
            table=info.digest,
            root=root,
            interfaces=machine,
            lease_ttl=ttl,
            timeout=deadline - time.monotonic(),
            request_id=request.request_id,
            placement=info.placement,
            replace=request.replace,
            encrypt=request.encrypt,
            address_filter=requests.address_filter(request),
            rdma=requests.rdma_options(request),
        )
        joined = await self._runner.start_call(join)
        # The job's ranks share a queue, so that only the first encodes the roster.
        queue = joined.roster.generation
        return await self._runner.scheduler.start(call.user, queue, responses.joined(joined))

    async def _read_table(self, request: job_pb2.JoinRequest, call: Call) -> _TableInfo:
        if not call.files.get("rank_table"):
            call.drop_files()
            return _TableInfo(request.world_size, request.root)
        table = await self._tables.read(call)
        if request.world_size not in (0, table.world_size):
            expected = f"{table.world_size}, the number of ranks in the rank table"
            raise InvalidArgument.of("join", "world_size", request.world_size, expected)
        placement = _placement(table, request.rank)
        return _TableInfo(table.world_size, _root(request.root, table), table.digest, placement)

    async def Restore(self, request: job_pb2.RestoreRequest, call: Call) -> job_pb2.RestoreResponse:
        # Another node may allow more than this one does.
        max_node_ranks = max(
            self._runner.node.limits.max_ranks_per_user, Limits().max_ranks_per_user
        )
        restore = await call.run(requests.restore(request, self._caller(call), max_node_ranks))
        # Raises if the process has died meanwhile.
        self._caller(call)
        return job_pb2.RestoreResponse(lease_ttl=await self._runner.start_call(restore))

    async def Vote(self, request: job_pb2.VoteRequest, call: Call) -> list[bytes]:
        voted = await self._runner.start_call(requests.vote(request))
        if not voted.roster and codec.is_short(voted):
            # A whole job waits for this, and the scheduler would pause between its answers.
            return finish(responses.voted(voted))
        # The job's ranks share a queue, so that only the first encodes the roster.
        return await self._runner.scheduler.start(
            call.user, voted.decision.id, responses.voted(voted)
        )

    async def Renew(self, request: job_pb2.RenewRequest, call: Call) -> job_pb2.RenewResponse:
        ttl = await self._runner.start_call(events.Renew(request.lease))
        return job_pb2.RenewResponse(lease_ttl=ttl)

    async def Leave(self, request: job_pb2.LeaveRequest, call: Call) -> job_pb2.LeaveResponse:
        error = requests.fault(request.fault) if request.HasField("fault") else None
        await self._runner.start_call(events.Leave(request.lease, error))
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
