"""api.sock: the gRPC server, with health and reflection."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote

import grpc

from ranklink.v1 import channel_pb2, job_pb2, node_pb2, topology_pb2
from ranklinkd.core.limits import Limits
from ranklinkd.edges.api.channel_service import ChannelService
from ranklinkd.edges.api.job_service import JobService
from ranklinkd.edges.api.node_service import NodeService
from ranklinkd.edges.api.rank_tables import RankTables
from ranklinkd.edges.api.topology_service import TopologyService
from ranklinkd.edges.host.rdma_nics import RdmaNics
from ranklinkd.edges.monitoring.grpc_health import (
    HEALTH_SERVICE,
    SERVICES,
    STOP_GRACE,
    add_health,
    queue_options,
)
from ranklinkd.edges.monitoring.health import Health
from ranklinkd.edges.network.peer_checks import PeerChecks
from ranklinkd.edges.network.roots import Roots
from ranklinkd.edges.ranks.attach import Attach
from ranklinkd.edges.rpc import compression
from ranklinkd.edges.rpc.calls import UNREAD_BYTES, Calls
from ranklinkd.edges.rpc.reflection import add_reflection

_MAX_OPTION = (1 << 31) - 1


class _CallCounter(grpc.GenericRpcHandler):
    """As the server's first handler, it sees every call arrive. It serves none."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> None:
        self._calls.on_progress()


@asynccontextmanager
async def serve_api(
    path: Path,
    calls: Calls,
    attach: Attach,
    roots: Roots,
    checks: PeerChecks,
    health: Health,
    nics: RdmaNics,
) -> AsyncIterator[None]:
    limits = calls.runner.node.limits
    max_streams = 2 * max(limits.max_pending_per_user, Limits().max_pending_per_user)
    options = [
        ("grpc.max_receive_message_length", limits.max_message_bytes),
        compression.SERVER_OPTION,
        ("grpc.server_handshake_timeout_ms", round(min(limits.handshake_timeout, 3600) * 1000)),
        ("grpc.so_reuseport", 0),
        # Otherwise gRPC widens its window, and buffers megabytes of each unread request.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", UNREAD_BYTES),
        ("grpc.max_concurrent_streams", min(max_streams, _MAX_OPTION)),
        *queue_options(min(4 * max_streams, _MAX_OPTION)),
    ]
    server = grpc.aio.server(handlers=[_CallCounter(calls)], options=options)
    tables = RankTables()
    for module, name, service in (
        (job_pb2, "JobService", JobService(calls, attach, tables, roots)),
        (channel_pb2, "ChannelService", ChannelService(calls, attach)),
        (topology_pb2, "TopologyService", TopologyService(calls, attach, tables)),
        (node_pb2, "NodeService", NodeService(calls, attach, checks, nics)),
    ):
        service.add_to(server, module.DESCRIPTOR.services_by_name[name])
    add_health(server, health)
    add_reflection(server, [*SERVICES, HEALTH_SERVICE])
    server.add_insecure_port(f"unix:{quote(bytes(path))}")
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=STOP_GRACE)
