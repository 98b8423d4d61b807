"""Calls the daemon's own gRPC server, whose threads can hang while the event loop runs."""

import asyncio
from pathlib import Path
from urllib.parse import quote

import grpc

from ranklinkd.edges.monitoring.grpc_health import HEALTH_SERVICE
from ranklinkd.edges.monitoring.health import Health
from ranklinkd.edges.rpc.calls import Calls

_PAUSE = 1.0
# A hang is counted in timer ticks, so that a stall of the whole daemon is not blamed on gRPC.
_TICK_SECONDS = 0.25
_HUNG_TICKS = 12


async def watch_grpc(path: Path, calls: Calls, health: Health) -> None:
    """Keeps one connection open, so that a shortage of descriptors is not taken for a hang."""
    target, options = f"unix:{quote(bytes(path))}", [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(target, options) as channel:
        check: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        check = channel.unary_unary(f"/{HEALTH_SERVICE}/Check")
        while True:
            # Any status shows that the threads run. Health checks the listener separately.
            await _wait_for(asyncio.ensure_future(check(b"").code()), calls, health)
            await asyncio.sleep(_PAUSE)


async def _wait_for(answer: asyncio.Future[grpc.StatusCode], calls: Calls, health: Health) -> None:
    idle_ticks = 0
    try:
        while not answer.done():
            health.set_hung(idle_ticks >= _HUNG_TICKS)
            before = calls.progress
            await asyncio.wait([answer], timeout=_TICK_SECONDS)
            # A server that serves other calls has only a backlog.
            idle_ticks = idle_ticks + 1 if calls.progress == before else 0
    finally:
        answer.cancel()
    health.set_hung(False)
