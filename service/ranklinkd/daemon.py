"""Puts the core and its edges together, and takes them apart again."""

import asyncio
import errno
import os
import secrets
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, closing, suppress
from hashlib import sha256
from pathlib import Path
from random import SystemRandom

import structlog

from ranklink.errors import Unavailable
from ranklinkd import rosters
from ranklinkd.core.context import Config
from ranklinkd.core.node import Node
from ranklinkd.core.records.events import NicsChanged
from ranklinkd.core.records.values import Address
from ranklinkd.edges import descriptors, garbage, run_dir, shares, sockets
from ranklinkd.edges.api import serve_api
from ranklinkd.edges.attach import Attach
from ranklinkd.edges.calls import Calls
from ranklinkd.edges.driver import Driver
from ranklinkd.edges.goodbyes import Goodbyes
from ranklinkd.edges.health import Health
from ranklinkd.edges.health_port import serve_health
from ranklinkd.edges.http_probes import HttpProbes
from ranklinkd.edges.lobby import Lobby
from ranklinkd.edges.metrics import Metrics
from ranklinkd.edges.nics import Nics
from ranklinkd.edges.peer_checks import PeerChecks
from ranklinkd.edges.peer_links import PeerLinks
from ranklinkd.edges.policy import Policy
from ranklinkd.edges.ports import Ports
from ranklinkd.edges.processes import Processes
from ranklinkd.edges.roots import Roots
from ranklinkd.edges.self_check import watch_grpc
from ranklinkd.edges.systemd import Systemd, watchdog_seconds
from ranklinkd.edges.tasks import Tasks
from ranklinkd.edges.wiring import Wiring
from ranklinkd.logs import Log
from ranklinkd.peers.handshake import Identity
from ranklinkd.reloading import Reloader
from ranklinkd.settings import Settings

_MACHINE_ID = Path("/etc/machine-id")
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
        identity = Identity(node_name(settings), boot=secrets.token_hex(8), keys=keys)
        config = Config(
            identity.node,
            served,
            settings.port_range,
            settings.node_timeout,
            rosters.size,
            settings.limits,
            has_shm=descriptors.can_share_memory(),
        )
        driver = Driver(Node(config, SystemRandom()))
        nics = Nics(served)
        driver.submit(NicsChanged(nics.inventory.nics))
        nics.on_change(lambda _, now: driver.submit(NicsChanged(now.nics)))

        health = Health(driver.stopped, nics.warnings)
        metrics = Metrics(driver, health, nics, lambda: log.limiter.total_dropped)
        systemd = stack.enter_context(closing(Systemd(health)))
        # They open first and close last, so as to report the start and the stop.
        probes = await _serve_probes(stack, settings, driver, health, metrics)

        tasks = Tasks(driver.crash)
        stack.push_async_callback(tasks.close)
        policy, lobby = Policy(identity, settings.allowed_networks, served), Lobby(driver)
        Wiring(driver, tasks, policy)
        links = PeerLinks(driver, tasks, policy, lobby)
        stack.callback(Ports(driver, tasks, policy, lobby, links, listeners).close)
        attach = Attach(driver, paths.attach)
        stack.callback(attach.close)
        goodbyes = Goodbyes(settings.run_dir)
        stack.callback(Processes(driver, attach, goodbyes).close)
        roots = Roots(driver.node.name, served, has_key=bool(keys))
        calls = Calls(driver)
        api = serve_api(paths.api, calls, attach, roots, PeerChecks(policy), health, nics)
        await stack.enter_async_context(api)

        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, driver.stop)
        reloader = Reloader(settings, load, driver, policy, links, log)
        loop.add_signal_handler(signal.SIGHUP, _reload, reloader, health, systemd, metrics)
        tasks.spawn(health.pulse((paths.api, paths.attach), metrics.lag.observe))
        if probes or watchdog_seconds():
            # With neither, the only probe is a gRPC call itself.
            stack.callback(tasks.spawn(watch_grpc(paths.api, calls, health)).cancel)
        tasks.spawn(nics.watch())
        tasks.spawn(goodbyes.sweep())
        tasks.spawn(garbage.collect(driver.node, calls))
        tasks.spawn(shares.sweep_api(driver, paths.api))
        tasks.spawn(systemd.report_faults())
        tasks.spawn(systemd.feed_watchdog())
        if settings.idle_exit:
            tasks.spawn(_stop_when_idle(driver, attach, settings.idle_exit))
        listen = ", ".join(map(str, served))
        health.start()
        _log.info(
            "ready", node=identity.node, run_dir=str(settings.run_dir), listen=listen, **probes
        )
        systemd.ready(f"serving as {identity.node} on {listen}")
        stack.callback(systemd.stopping)
        on_ready()
        await driver.stopped
        _log.info("stopping")


async def _serve_probes(
    stack: AsyncExitStack, settings: Settings, driver: Driver, health: Health, metrics: Metrics
) -> dict[str, str]:
    """Returns the addresses as bound, by setting."""
    bound = {}
    tasks = Tasks(driver.crash)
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
    """The same after a restart, and different for two daemons on one machine."""
    if settings.node_name:
        return settings.node_name
    machine = b""
    with suppress(OSError):
        machine = _MACHINE_ID.read_bytes()
    host = os.fsencode(socket.gethostname()).decode(errors="replace")
    place = repr((machine, str(settings.run_dir.resolve()), settings.addresses))
    return f"{host}-{sha256(place.encode()).hexdigest()[:6]}"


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


async def _stop_when_idle(driver: Driver, attach: Attach, seconds: float) -> None:
    idle_checks = 0
    while idle_checks <= _IDLE_CHECKS:
        await asyncio.sleep(seconds / _IDLE_CHECKS)
        node = driver.node
        is_idle = attach.is_idle and not node.jobs.running and not node.joining.joiners
        idle_checks = idle_checks + 1 if is_idle else 0
    driver.stop()
