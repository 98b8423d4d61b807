"""The RDMA NICs that this daemon serves, kept up to date."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

import structlog

from ranklink import nics as binding
from ranklink.errors import Unavailable
from ranklink.nic_filter import NicFilter
from ranklinkd.core.network import nic_events
from ranklinkd.core.network.listeners import covers
from ranklinkd.core.records.reports import UserEvent
from ranklinkd.core.records.values import Address, Gid, Inventory, Nic
from ranklinkd.edges.host import interfaces

# libibverbs has no event for a new device, so the devices are polled.
_POLL_SECONDS = 1.0
_MAX_NAMED = 16
_NO_DEVICE = "its host has no RDMA device"
_log = structlog.get_logger()


class RdmaNics:
    def __init__(self, served: Sequence[Address], devices: NicFilter) -> None:
        self._served = served
        self._devices = devices
        self._devices_seen: frozenset[object] = frozenset()
        self._events: binding.PortEvents | None = None
        self._was_read = True
        self._callbacks: list[Callable[[list[UserEvent]], None]] = []
        self.inventory = Inventory(absence=_NO_DEVICE)
        self.inventory = self._read()
        self._have_worked = {nic.name for nic in self.inventory.nics if nic.is_active}
        if self._devices_seen and not self.inventory.nics:
            _log.info("serving no RDMA", reason=self.inventory.absence)

    @property
    def failed(self) -> list[Nic]:
        """The ports that are down, except spares, which have never worked and have no address."""
        return [
            nic
            for nic in self.inventory.nics
            if not nic.is_active
            if nic.name in self._have_worked
            or any(not ip_address(host).is_link_local for host in nic.addresses)
        ]

    def warnings(self) -> list[str]:
        """One line at most, since gRPC refuses a long trailer."""
        names = [nic.name for nic in self.failed]
        more = ", ..." * (len(names) > _MAX_NAMED)
        return [f"RDMA ports are down: {', '.join(names[:_MAX_NAMED])}{more}"] if names else []

    def on_change(self, callback: Callable[[list[UserEvent]], None]) -> None:
        """The callback gets the events that describe each change of the inventory."""
        self._callbacks.append(callback)

    async def watch(self) -> None:
        while True:
            if await self._wait_for_event() or not self._was_read or self._have_devices_changed():
                # In a thread, since a query goes to the NIC's firmware, which a fault can slow.
                self._update(await asyncio.to_thread(self._read))

    def _update(self, after: Inventory) -> None:
        before, self.inventory = self.inventory, after
        if after == before:
            return
        self._have_worked.update(nic.name for nic in after.nics if nic.is_active)
        changes = list(nic_events.between(before, after))
        for event in changes:
            write = _log.warning if event.cause else _log.info
            write(event.kind.replace("_", " "), detail=event.message)
        for callback in self._callbacks:
            callback(changes)

    async def _wait_for_event(self) -> bool:
        if not self._events:
            await asyncio.sleep(_POLL_SECONDS)
            return False
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._events.fileno(), is_readable.set)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await is_readable.wait()
        finally:
            loop.remove_reader(self._events.fileno())
        return is_readable.is_set()

    def _have_devices_changed(self) -> bool:
        return binding.device_marks() != self._devices_seen

    def _read(self) -> Inventory:
        try:
            every_port = self._ports()
        except Unavailable as error:
            self._events, self._was_read = None, False
            return Inventory(absence=str(error))
        self._was_read = True
        ports = [port for port in every_port if self._devices.allows(port.device, port.number)]
        if nics := tuple(filter(self._is_served, map(self._describe, ports))):
            return Inventory(nics)
        if ports:
            names = ", ".join(dict.fromkeys(port.device for port in ports))
            return Inventory(
                absence=f"its listen addresses cover no RDMA device; add one on {names}"
            )
        if every_port:
            names = ", ".join(f"{port.device}:{port.number}" for port in every_port)
            return Inventory(
                absence=f"its rdma_devices, {str(self._devices)!r}, leaves out every port; "
                f"let it match one of {names}"
            )
        if self._devices_seen:
            return Inventory(
                absence="libibverbs can use none of its host's RDMA devices; it needs "
                "/dev/infiniband and the NIC's driver, such as ibverbs-providers"
            )
        return Inventory(absence=_NO_DEVICE)

    def _ports(self) -> list[binding.Port]:
        devices = binding.device_marks()
        if devices != self._devices_seen:
            # Closed first, since a new device may have the name of one that is still open.
            self._devices_seen, self._events = devices, None
        if not devices:
            return []
        # Watching starts before the listing, so that no change falls between them.
        self._events = self._events or binding.watch_ports()
        self._events.clear()
        return binding.list_ports()

    def _describe(self, port: binding.Port) -> Nic:
        gids = tuple(map(_gid, port.gids))
        hosts = (gid.address for gid in gids) if port.is_ethernet else _ipoib_addresses(port)
        served = (host for host in hosts if host and self._covers(host))
        return Nic(
            device=port.device,
            port=port.number,
            state=port.state,
            link_layer="ethernet" if port.is_ethernet else "infiniband",
            mtu=port.mtu,
            speed=port.megabits,
            numa_node=binding.numa_node(port),
            lid=port.lid,
            gids=gids,
            addresses=tuple(dict.fromkeys(served)),
            manager_lid=port.manager_lid,
        )

    def _covers(self, host: str) -> bool:
        return any(covers(address, host) for address in self._served)

    def _is_served(self, nic: Nic) -> bool:
        """A port stays served, since its interface loses its IPv6 addresses when it goes down."""
        return (
            bool(nic.addresses)
            # InfiniBand needs no IP address, so choosing the port is enough.
            or (nic.link_layer == "infiniband" and bool(self._devices.entries))
            or any(ip_address(host).is_unspecified for host, _ in self._served)
            or any(nic.name == known.name for known in self.inventory.nics)
        )


def _gid(gid: binding.Gid) -> Gid:
    value = IPv6Address(bytes(gid.octets))
    address = "" if gid.type == "infiniband" else str(value.ipv4_mapped or value)
    text = f"::ffff:{value.ipv4_mapped}" if value.ipv4_mapped else str(value)
    return Gid(gid.index, gid.type, text, address)


def _ipoib_addresses(port: binding.Port) -> Iterator[str]:
    """The addresses of its IPoIB interfaces, whose hardware addresses end in the port's GUID."""
    guids = tuple(bytes(gid.octets[8:]).hex(":") for gid in port.gids)
    for each in interfaces.addresses():
        with suppress(OSError):
            if (
                Path("/sys/class/net", each.subnet.nic, "address")
                .read_text()
                .strip()
                .endswith(guids)
            ):
                yield each.address
