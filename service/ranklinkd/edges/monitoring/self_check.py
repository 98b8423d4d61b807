"""Calls the daemon's own gRPC server, whose threads can hang while the event loop runs."""

import asyncio
from pathlib import Path
from urllib.parse import quote

import grpc

from ranklinkd.edges.monitoring.grpc_health import HEALTH_SERVICE
from ranklinkd.edges.monitoring.health import Health
from ranklinkd.edges.rpc.calls import Calls

_PAUSE = 1.0
# Counting these keeps a stall of the whole daemon from counting against gRPC.
_TICK_SECONDS = 0.25
_HUNG_TICKS = 12


async def watch_grpc(path: Path, calls: Calls, health: Health) -> None:
    """It keeps one connection, so a shortage of descriptors does not pass for a hang."""
    target, options = f"unix:{quote(bytes(path))}", [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(target, options) as channel:
        check: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        check = channel.unary_unary(f"/{HEALTH_SERVICE}/Check")
        while True:
            # Any status will do: a listener that has died is noticed apart.
            await _wait_for(asyncio.ensure_future(check(b"").code()), calls, health)
            await asyncio.sleep(_PAUSE)


async def _wait_for(answer: asyncio.Future[grpc.StatusCode], calls: Calls, health: Health) -> None:
    still_ticks = 0
    try:
        while not answer.done():
            health.set_hung(still_ticks >= _HUNG_TICKS)
            before = calls.progress
            await asyncio.wait([answer], timeout=_TICK_SECONDS)
            # A server that serves other calls has only a backlog.
            still_ticks = still_ticks + 1 if calls.progress == before else 0
    finally:
        answer.cancel()
    health.set_hung(False)
