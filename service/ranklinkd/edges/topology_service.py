"""TopologyService. Its reference is the comments in protos/ranklink/v1/topology.proto."""

# ruff: noqa: N802

import asyncio
from functools import partial

from ranklink.v1 import topology_pb2, types_pb2
from ranklinkd import codec
from ranklinkd.core.records.values import Endpoint, Engine, Interface
from ranklinkd.core.routing import selection
from ranklinkd.core.routing.table_links import Fabric, Link, Place
from ranklinkd.core.work import Steps
from ranklinkd.edges import answers, requests
from ranklinkd.edges.attach import Attach
from ranklinkd.edges.calls import Call, Calls
from ranklinkd.edges.gates import Gates
from ranklinkd.edges.rpc import Service
from ranklinkd.edges.tables import Tables
from ranklinkd.topology import RankTable


class TopologyService(Service):
    def __init__(self, calls: Calls, attach: Attach, tables: Tables) -> None:
        super().__init__(calls, attach)
        self._tables = tables
        self._threads = Gates(1)

    async def DescribeTable(
        self, request: topology_pb2.DescribeTableRequest, call: Call
    ) -> list[bytes]:
        described = await call.run(_describe(await self._tables.read(call)))
        return answers.held(call, [described.SerializeToString()])

    async def PlanLinks(
        self, request: topology_pb2.PlanLinksRequest, call: Call
    ) -> topology_pb2.PlanLinksResponse:
        engine = requests.choice("plan", "engine", Engine, request.engine) or Engine.CPU
        operation = request.operation.strip().lower() or "create_channel"
        fabric = fabric_of(await self._tables.read(call))
        # One thread for each user, since every thread competes with the event loop.
        async with self._threads.enter(call.user):
            plan = await asyncio.to_thread(
                selection.plan, fabric, operation, request.rank, request.peer, engine
            )
        return topology_pb2.PlanLinksResponse(
            transport=plan.transport,
            links=map(_link, plan.links),
            candidates=map(_link, plan.candidates),
            rule=plan.rule,
            reason=plan.reason,
            downgrade=plan.downgrade,
        )


def fabric_of(table: RankTable) -> Fabric:
    """Takes each server for a node that has all the addresses that the table gives it."""
    return Fabric(table.world_size, partial(_place, table), table.specimens)


def _place(table: RankTable, rank: int) -> Place:
    server = table.server_of(rank)
    port = table.host_port(rank) or 0
    hosts = (Interface(Endpoint(server.address, port)),) if server.address else ()
    return Place(server.id, table.interfaces(rank), hosts)


def _describe(table: RankTable) -> Steps[topology_pb2.DescribeTableResponse]:
    response = topology_pb2.DescribeTableResponse(format=table.format, world_size=table.world_size)
    pods: dict[str, topology_pb2.TablePod] = {}
    for index, server in enumerate(table.servers):
        response.servers.add(
            id=server.id,
            host_ip=server.host_ip,
            ranks=server.ranks,
            device_ids=[device.id for device in server.devices],
        )
        if server.pod:
            if server.pod not in pods:
                pods[server.pod] = response.pods.add(id=server.pod)
            pods[server.pod].servers.append(index)
        yield
    return response


def _link(link: Link) -> topology_pb2.Link:
    return topology_pb2.Link(
        layer=link.layer,
        local=types_pb2.Endpoint(**codec.encode(link.local.endpoint)),
        remote=types_pb2.Endpoint(**codec.encode(link.remote.endpoint)),
        die=link.die,
        bandwidth=link.bandwidth,
        obstacle=link.obstacle,
    )
