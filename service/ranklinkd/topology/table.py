"""What a rank table says, whatever its format. Addresses are in their canonical spelling."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ranklinkd.addresses import canonical_ip
from ranklinkd.core.records.values import Endpoint, Interface


class Uplink(NamedTuple):
    """The network that one of a device's addresses is on. Devices cabled alike share these."""

    address_index: int
    """An index into the device's addresses."""
    layer: int = 0
    plane: str = ""
    protocol: str = "tcp"
    location: str = "device"
    die: int = 0
    bandwidth: int = 1


class Device(NamedTuple):
    """One rank's device, and the ports that the rank asks for on its device and host NICs."""

    rank: int
    id: int | None
    """None for a rank that runs on the host."""
    addresses: tuple[str, ...] = ()
    device_port: int | None = None
    host_port: int | None = None
    uplinks: tuple[Uplink, ...] | None = None
    """None if each address is simply a device NIC on the table's one network."""
    networks: tuple[str, ...] = ()
    """The net instance on each layer from 0, or "" for none."""
    backups: tuple[tuple[int, str], ...] = ()
    """Pairs of an index into `addresses` and a backup for that address."""


@dataclass(frozen=True, slots=True)
class Server:
    """One host. `devices` are in rank order."""

    id: str
    host_ip: str | None
    devices: tuple[Device, ...]
    pod: str | None = None

    @classmethod
    def of(
        cls, name: str, host_ip: str | None, devices: Iterable[Device], pod: str | None = None
    ) -> Self:
        return cls(name, host_ip, tuple(sorted(devices, key=lambda device: device.rank)), pod)

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(device.rank for device in self.devices)

    @property
    def address(self) -> str | None:
        """Many tables have no host_ip, and use the address as the id."""
        return self.host_ip or canonical_ip(self.id)


@dataclass(frozen=True, slots=True)
class RankTable:
    """A checked table: `servers`, in file order, hold each of the ranks 0..N-1 once.

    Two tables have the same `digest` when they put the same ranks on the same pods, servers,
    devices, networks, addresses and ports, in whatever order and spelling.
    """

    format: str
    servers: tuple[Server, ...]
    digest: str = field(init=False)
    _by_rank: dict[int, tuple[Server, Device]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Computed now, so that the cost falls on the parser and not on the event loop.
        object.__setattr__(self, "digest", _digest(self.servers))
        by_rank = {each.rank: (server, each) for server in self.servers for each in server.devices}
        object.__setattr__(self, "_by_rank", by_rank)

    @property
    def world_size(self) -> int:
        return len(self._by_rank)

    @property
    def root_host(self) -> str | None:
        """The IP address of rank 0's server, if the table gives one."""
        return self.server_of(0).address

    def server_of(self, rank: int) -> Server:
        return self._by_rank[rank][0]

    def host_ip(self, rank: int) -> str | None:
        return self.server_of(rank).host_ip

    def host_port(self, rank: int) -> int | None:
        return self._by_rank[rank][1].host_port

    def interfaces(self, rank: int) -> tuple[Interface, ...]:
        """An endpoint's port is 0 where the table names none."""
        device = self._by_rank[rank][1]
        uplinks = (
            map(Uplink, range(len(device.addresses))) if device.uplinks is None else device.uplinks
        )
        return tuple(_interface(device, uplink) for uplink in uplinks)

    def representative_ranks(self) -> list[int]:
        """For each way that devices are cabled, two such ranks on different servers."""
        kinds: dict[object, dict[str, int]] = defaultdict(dict)
        for rank, (server, device) in self._by_rank.items():
            uplinks = device.uplinks or ()
            outer = tuple(uplink for uplink in uplinks if uplink.layer or not device.networks)
            families = tuple(":" in device.addresses[uplink.address_index] for uplink in outer)
            if len(kind := kinds[outer, families, device.networks[1:]]) < 2:
                kind.setdefault(server.id, rank)
        return [rank for kind in kinds.values() for rank in kind.values()]


def _interface(device: Device, uplink: Uplink) -> Interface:
    address = device.addresses[uplink.address_index]
    port = device.host_port if uplink.location == "host" else device.device_port
    return Interface(
        Endpoint(
            address, port or 0, uplink.protocol, uplink.location, uplink.die, uplink.bandwidth
        ),
        uplink.layer,
        device.networks[uplink.layer] if device.networks else "",
        uplink.plane,
        tuple(
            backup
            for address_index, backup in device.backups
            if address_index == uplink.address_index
        ),
    )


def _digest(servers: tuple[Server, ...]) -> str:
    # Nodes on different releases compare digests, so this encoding must not change.
    digest = hashlib.sha256()
    layouts: dict[tuple[Uplink, ...] | None, int] = {}
    for server in sorted(servers, key=lambda server: server.devices[0].rank):
        devices = [(d.rank, d.id, d.addresses, d.device_port, d.host_port) for d in server.devices]
        digest.update(json.dumps([server.id, server.host_ip, devices]).encode())
        extras = [
            (d.rank, layouts.setdefault(d.uplinks, len(layouts)), d.networks, d.backups)
            for d in server.devices
            if d.uplinks is not None or d.backups
        ]
        if extras or server.pod:
            digest.update(json.dumps([server.pod, extras]).encode())
    if layouts:
        digest.update(json.dumps(list(layouts)).encode())
    return digest.hexdigest()
