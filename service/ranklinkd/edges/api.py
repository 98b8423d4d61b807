"""api.sock: the gRPC server, with health and reflection."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote

import grpc
from grpc_reflection.v1alpha import reflection

from ranklink.v1 import channel_pb2, job_pb2, node_pb2, topology_pb2
from ranklinkd.edges import services
from ranklinkd.edges.attach import Attach
from ranklinkd.edges.driver import Driver
from ranklinkd.edges.grpc_probes import HEALTH_SERVICE, SERVICES, STOP_GRACE, add_health
from ranklinkd.edges.health import Health
from ranklinkd.edges.nics import Nics
from ranklinkd.edges.node_service import NodeService
from ranklinkd.edges.peer_checks import PeerChecks
from ranklinkd.edges.roots import Roots
from ranklinkd.edges.rpc import add_service
from ranklinkd.edges.tables import Tables
from ranklinkd.edges.topology_service import TopologyService


@asynccontextmanager
async def serve_api(
    path: Path,
    driver: Driver,
    attach: Attach,
    roots: Roots,
    checks: PeerChecks,
    health: Health,
    nics: Nics,
) -> AsyncIterator[None]:
    limits = driver.node.limits
    options = [
        ("grpc.max_receive_message_length", limits.max_message_bytes),
        ("grpc.server_handshake_timeout_ms", round(min(limits.handshake_timeout, 3600) * 1000)),
        ("grpc.so_reuseport", 0),
    ]
    server = grpc.aio.server(options=options)
    tables = Tables()
    for module, service in (
        (job_pb2, services.JobService(driver, attach, tables, roots)),
        (channel_pb2, services.ChannelService(driver, attach)),
        (topology_pb2, TopologyService(driver, attach, tables)),
        (node_pb2, NodeService(driver, attach, checks, nics)),
    ):
        add_service(server, module.DESCRIPTOR.services_by_name[type(service).__name__], service)
    add_health(server, health)
    reflection.enable_server_reflection(
        [*SERVICES, HEALTH_SERVICE, reflection.SERVICE_NAME], server
    )
    with health.watching(path.name):
        server.add_insecure_port(f"unix:{quote(bytes(path))}")
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=STOP_GRACE)
