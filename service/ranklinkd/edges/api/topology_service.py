"""TopologyService. Its reference is the comments in protos/ranklink/v1/topology.proto."""

# ruff: noqa: N802

import asyncio
from functools import partial

from ranklink.v1 import topology_pb2, types_pb2
from ranklinkd.core.records.values import Endpoint, Interface
from ranklinkd.core.routing import selection
from ranklinkd.core.routing.table_links import RankAddresses, RankLayout, TableLink
from ranklinkd.core.work import Steps
from ranklinkd.edges.api import requests, responses
from ranklinkd.edges.api.rank_tables import RankTables
from ranklinkd.edges.api.service import Service
from ranklinkd.edges.ranks.attach import Attach
from ranklinkd.edges.rpc.calls import Call, Calls
from ranklinkd.edges.runtime.semaphores import KeyedSemaphore
from ranklinkd.topology import RankTable
from ranklinkd.wire import codec


class TopologyService(Service):
    def __init__(self, calls: Calls, attach: Attach, tables: RankTables) -> None:
        super().__init__(calls, attach)
        self._tables = tables
        self._threads = KeyedSemaphore(1)

    async def DescribeTable(
        self, request: topology_pb2.DescribeTableRequest, call: Call
    ) -> list[bytes]:
        described = await call.run(_describe(await self._tables.read(call)))
        return responses.charge(call, [described.SerializeToString()])

    async def PlanLinks(
        self, request: topology_pb2.PlanLinksRequest, call: Call
    ) -> topology_pb2.PlanLinksResponse:
        engine = requests.engine_of("plan", request.engine)
        operation = request.operation.strip().lower() or "create_channel"
        layout = layout_of(await self._tables.read(call))
        # One thread for each user, since every thread competes with the event loop.
        async with self._threads.enter(call.user):
            chosen = await asyncio.to_thread(
                selection.select, layout, operation, request.rank, request.peer, engine
            )
        return topology_pb2.PlanLinksResponse(
            transport=chosen.transport,
            links=map(_link, chosen.links),
            candidates=map(_link, chosen.candidates),
            rule=chosen.rule,
            reason=chosen.reason,
            downgrade=chosen.downgrade,
        )


def layout_of(table: RankTable) -> RankLayout:
    """Assumes that each server is a node that has all the addresses that the table gives it."""
    return RankLayout(table.world_size, partial(_addresses_of, table), table.representative_ranks)


def _addresses_of(table: RankTable, rank: int) -> RankAddresses:
    server = table.server_of(rank)
    port = table.host_port(rank) or 0
    hosts = (Interface(Endpoint(server.address, port)),) if server.address else ()
    return RankAddresses(server.id, table.interfaces(rank), hosts)


def _describe(table: RankTable) -> Steps[topology_pb2.DescribeTableResponse]:
    response = topology_pb2.DescribeTableResponse(format=table.format, world_size=table.world_size)
    pods: dict[str, topology_pb2.TablePod] = {}
    for index, server in enumerate(table.servers):
        response.servers.add(
            id=server.id,
            host_ip=server.host_ip,
            ranks=server.ranks,
            device_ids=[device.id or 0 for device in server.devices],
            host_ranks=[device.rank for device in server.devices if device.id is None],
        )
        if server.pod:
            if server.pod not in pods:
                pods[server.pod] = response.pods.add(id=server.pod)
            pods[server.pod].servers.append(index)
        yield
    return response


def _link(link: TableLink) -> topology_pb2.Link:
    return topology_pb2.Link(
        layer=link.layer,
        local=types_pb2.Endpoint(**codec.encode(link.local.endpoint)),
        remote=types_pb2.Endpoint(**codec.encode(link.remote.endpoint)),
        die=link.die,
        bandwidth=link.bandwidth,
        obstacle=link.obstacle,
    )
