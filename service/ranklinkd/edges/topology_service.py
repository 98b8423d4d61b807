"""TopologyService. Its reference is the comments in protos/ranklink/v1/topology.proto."""

# ruff: noqa: N802

import asyncio
from functools import partial

from ranklink.v1 import topology_pb2, topology_pb2_grpc, types_pb2
from ranklinkd import codec
from ranklinkd.core import selection
from ranklinkd.core.fabric import Fabric, Link, Place
from ranklinkd.core.values import Endpoint, Engine, Interface
from ranklinkd.edges import requests
from ranklinkd.edges.attach import Attach
from ranklinkd.edges.driver import Driver
from ranklinkd.edges.rpc import Context, Service, rpc
from ranklinkd.edges.tables import Tables
from ranklinkd.topology import RankTable


class TopologyService(Service, topology_pb2_grpc.TopologyServiceServicer):
    """A large table's answers take a while to work out, so that is done off the event loop."""

    def __init__(self, driver: Driver, attach: Attach, tables: Tables) -> None:
        super().__init__(driver, attach)
        self._tables = tables

    @rpc
    async def DescribeTable(
        self, request: topology_pb2.DescribeTableRequest, context: Context
    ) -> topology_pb2.DescribeTableResponse:
        table = await self._tables.read(request.rank_table, request.topology)
        return await asyncio.to_thread(_describe, table)

    @rpc
    async def PlanLinks(
        self, request: topology_pb2.PlanLinksRequest, context: Context
    ) -> topology_pb2.PlanLinksResponse:
        engine = requests.choice("plan", "engine", Engine, request.engine) or Engine.CPU
        operation = request.operation.strip().lower() or "create_channel"
        table = await self._tables.read(request.rank_table, request.topology)
        plan = await asyncio.to_thread(
            selection.plan, fabric_of(table), operation, request.rank, request.peer, engine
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


def _describe(table: RankTable) -> topology_pb2.DescribeTableResponse:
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
