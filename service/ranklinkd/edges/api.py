"""api.sock: the gRPC server, with health and reflection."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ranklink.v1 import channel_pb2_grpc, job_pb2_grpc, node_pb2_grpc, topology_pb2_grpc
from ranklinkd.edges import services
from ranklinkd.edges.attach import Attach
from ranklinkd.edges.driver import Driver
from ranklinkd.edges.node_service import NodeService
from ranklinkd.edges.roots import Roots
from ranklinkd.edges.tables import Tables

_NAMES = [f"ranklink.v1.{name}Service" for name in ("Job", "Channel", "Topology", "Node")]
# Calls end by themselves at a stop. Cancelling them makes gRPC log an error in every client.
_STOP_GRACE = 0.5


@asynccontextmanager
async def serve_api(
    path: Path, driver: Driver, attach: Attach, roots: Roots
) -> AsyncIterator[None]:
    limits = driver.node.limits
    options = [
        ("grpc.max_receive_message_length", limits.max_message_bytes),
        ("grpc.server_handshake_timeout_ms", round(min(limits.handshake_timeout, 3600) * 1000)),
        ("grpc.so_reuseport", 0),
    ]
    server = grpc.aio.server(options=options)
    tables = Tables()
    job_pb2_grpc.add_JobServiceServicer_to_server(
        services.JobService(driver, attach, tables, roots), server
    )
    channel_pb2_grpc.add_ChannelServiceServicer_to_server(
        services.ChannelService(driver, attach), server
    )
    topology_pb2_grpc.add_TopologyServiceServicer_to_server(
        services.TopologyService(driver, attach, tables), server
    )
    node_pb2_grpc.add_NodeServiceServicer_to_server(NodeService(driver, attach), server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    for name in _NAMES:
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [*_NAMES, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    server.add_insecure_port(f"unix:{quote(bytes(path))}")
    await server.start()
    try:
        yield
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(grace=_STOP_GRACE)
