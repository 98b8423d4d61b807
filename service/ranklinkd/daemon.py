"""Builds the core and its edges, runs them, and closes them in reverse order."""

import asyncio
import errno
import secrets
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, closing
from random import SystemRandom

import structlog

from ranklink import tls
from ranklink.errors import Unavailable
from ranklink.nic_filter import NicFilter
from ranklinkd.core.context import Config
from ranklinkd.core.node import Node
from ranklinkd.core.records.events import NicsChanged
from ranklinkd.core.records.values import Address
from ranklinkd.edges.api import connection_quota
from ranklinkd.edges.api.node_summary import NodeSummaries
from ranklinkd.edges.api.server import serve_api
from ranklinkd.edges.channels import descriptors
from ranklinkd.edges.channels.connector import Connector
from ranklinkd.edges.channels.redialler import Redialler
from ranklinkd.edges.host import naming, run_dir
from ranklinkd.edges.host.rdma_nics import RdmaNics
from ranklinkd.edges.monitoring.health import Health
from ranklinkd.edges.monitoring.health_port import serve_health
from ranklinkd.edges.monitoring.http_probes import HttpProbes
from ranklinkd.edges.monitoring.logs import Log
from ranklinkd.edges.monitoring.metrics import Metrics
from ranklinkd.edges.monitoring.self_check import watch_grpc
from ranklinkd.edges.monitoring.systemd import Systemd, watchdog_seconds
from ranklinkd.edges.network import sockets
from ranklinkd.edges.network.listeners import TcpListeners
from ranklinkd.edges.network.peer_checks import PeerChecks
from ranklinkd.edges.network.peer_links import PeerLinks
from ranklinkd.edges.network.policy import Policy
from ranklinkd.edges.network.roots import Roots
from ranklinkd.edges.network.unauthenticated import Unauthenticated
from ranklinkd.edges.ranks import progress
from ranklinkd.edges.ranks.attach import Attach
from ranklinkd.edges.ranks.goodbyes import Goodbyes
from ranklinkd.edges.ranks.liveness import Liveness
from ranklinkd.edges.rpc.calls import Calls
from ranklinkd.edges.runtime import garbage_collection
from ranklinkd.edges.runtime.runner import Runner
from ranklinkd.edges.runtime.tasks import Tasks
from ranklinkd.peers.handshake import Identity
from ranklinkd.reloading import Reloader
from ranklinkd.settings import Settings
from ranklinkd.wire import rosters

_IDLE_CHECKS = 10
_log = structlog.get_logger()


async def run(
    settings: Settings,
    keys: tuple[bytes, ...],
    load: Callable[[], Settings],
    log: Log,
    on_ready: Callable[[], None],
) -> None:
    """Serves until SIGTERM or SIGINT. Raises an Error if it cannot start."""
    async with AsyncExitStack() as stack:
        paths = stack.enter_context(run_dir.own(settings.run_dir))
        listeners = [stack.enter_context(listener) for listener in _listen(settings)]
        served = tuple(Address(*listener.getsockname()[:2]) for listener in listeners)
        naming.keep_default_name(settings.run_dir, settings.addresses)
        encryption = {"encrypt": settings.encrypt, "can_encrypt": not tls.obstacle()}
        identity = Identity(node_name(settings), secrets.token_hex(8), keys, **encryption)
        config = Config(
            identity.node,
            served,
            settings.port_range,
            settings.node_timeout,
            rosters.size,
            settings.limits,
            has_shm=descriptors.can_share_memory(),
            stall_after=settings.stall_after,
            **encryption,
        )
        runner = Runner(Node(config, SystemRandom()))
        nics = RdmaNics(served, NicFilter.parse_as_nccl(settings.rdma_devices or ""))
        runner.submit(NicsChanged(nics.inventory.nics))
        nics.on_change(lambda _: runner.submit(NicsChanged(nics.inventory.nics)))

        health = Health(runner.stopped, nics.warnings)
        metrics = Metrics(runner, health, nics, lambda: log.limiter.total_dropped)
        systemd = stack.enter_context(closing(Systemd(health)))
        # The probes open first and close last, so that they report the start and the stop.
        probes = await _serve_probes(stack, settings, runner, health, metrics)

        tasks = Tasks(runner.crash)
        stack.push_async_callback(tasks.close)
        policy, unauthenticated = (
            Policy(identity, settings.allowed_networks, served),
            Unauthenticated(runner),
        )
        connector = Connector(runner, tasks, policy)
        Redialler(runner, tasks, policy)
        summaries = NodeSummaries(runner, policy, health, nics)
        links = PeerLinks(runner, tasks, policy, unauthenticated, summaries.summarize)
        tcp = TcpListeners(
            runner, tasks, policy, unauthenticated, links, connector.accept, listeners
        )
        stack.callback(tcp.close)
        attach = Attach(runner, paths.attach)
        stack.callback(attach.close)
        progress.serve(runner, attach)
        goodbyes = Goodbyes(settings.run_dir)
        stack.callback(Liveness(runner, attach.activity, goodbyes).close)
        roots = Roots(runner.node.name, served, has_key=bool(keys))
        calls = Calls(runner)
        api = serve_api(paths.api, calls, attach, roots, PeerChecks(policy), health, nics)
        await stack.enter_async_context(api)

        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, runner.stop)
        reloader = Reloader(settings, load, runner, policy, links, log)
        loop.add_signal_handler(signal.SIGHUP, _reload, reloader, health, systemd, metrics)
        tasks.spawn(health.watch_files((paths.api, paths.attach), metrics.lag.observe))
        tasks.spawn(health.watch_grpc_listener(paths.api))
        if probes or watchdog_seconds():
            # Without probes or a watchdog, health is read only over gRPC, which shows a hang
            # anyway.
            stack.callback(tasks.spawn(watch_grpc(paths.api, calls, health)).cancel)
        tasks.spawn(nics.watch())
        tasks.spawn(goodbyes.sweep())
        tasks.spawn(garbage_collection.collect(runner.node, calls.pending.total, calls.held.total))
        tasks.spawn(connection_quota.enforce(runner, paths.api))
        tasks.spawn(systemd.report_faults())
        tasks.spawn(systemd.feed_watchdog())
        if settings.idle_exit:
            tasks.spawn(_stop_when_idle(runner, attach, settings.idle_exit))
        listen = ", ".join(map(str, served))
        health.start()
        _log.info(
            "ready", node=identity.node, run_dir=str(settings.run_dir), listen=listen, **probes
        )
        systemd.ready(f"serving as {identity.node} on {listen}")
        stack.callback(systemd.stopping)
        on_ready()
        await runner.stopped
        _log.info("stopping")


async def _serve_probes(
    stack: AsyncExitStack, settings: Settings, runner: Runner, health: Health, metrics: Metrics
) -> dict[str, str]:
    """Returns the address that each probe port is bound to, by the name of its setting."""
    bound = {}
    tasks = Tasks(runner.crash)
    stack.push_async_callback(tasks.close)
    if settings.metrics:
        http = HttpProbes(Address(*settings.metrics), tasks, health, metrics)
        stack.callback(http.close)
        bound["metrics"] = str(http.address)
    if settings.health:
        address, inner = Address(*settings.health), settings.run_dir / "health.sock"
        serving = serve_health(address, inner, health, tasks, metrics.on_rejected_probe)
        bound["health"] = str(await stack.enter_async_context(serving))
    return bound


def _reload(reloader: Reloader, health: Health, systemd: Systemd, metrics: Metrics) -> None:
    if not health.is_stopping:
        with systemd.reloading():
            metrics.on_reload(reloader.reload())


def node_name(settings: Settings) -> str:
    return settings.node_name or naming.default_name(settings.run_dir, settings.addresses)


def _listen(settings: Settings) -> Iterator[socket.socket]:
    for address in map(Address._make, settings.addresses):
        try:
            yield sockets.listen(address)
        except Unavailable as error:
            # The default covers both families, and a host may have IPv6 switched off.
            is_optional = not settings.listen and address.host == "::"
            if not is_optional or getattr(error.__cause__, "errno", None) == errno.EADDRINUSE:
                raise
            _log.info("serving IPv4 alone", reason=str(error))


async def _stop_when_idle(runner: Runner, attach: Attach, seconds: float) -> None:
    idle_checks = 0
    while idle_checks <= _IDLE_CHECKS:
        await asyncio.sleep(seconds / _IDLE_CHECKS)
        node = runner.node
        is_idle = attach.is_idle and not node.jobs.running and not node.joining.joiners
        idle_checks = idle_checks + 1 if is_idle else 0
    runner.stop()
