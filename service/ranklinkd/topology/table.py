"""What a rank table says, whatever its format. Addresses are in their canonical spelling."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ranklinkd.addresses import canonical_ip
from ranklinkd.core.records.values import Endpoint, Interface


class Wire(NamedTuple):
    """What one of a device's addresses is plugged into. Devices that are alike share these."""

    slot: int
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
    id: int
    addresses: tuple[str, ...] = ()
    device_port: int | None = None
    host_port: int | None = None
    wires: tuple[Wire, ...] | None = None
    """None if each address is simply a device NIC on the table's one network."""
    networks: tuple[str, ...] = ()
    """The net instance on each layer from 0, or "" for none."""
    backups: tuple[tuple[int, str], ...] = ()
    """Each is a slot and a spare address for it."""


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
    _homes: dict[int, tuple[Server, Device]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Eager, so that the cost falls on whoever parses and not on the event loop.
        object.__setattr__(self, "digest", _digest(self.servers))
        homes = {each.rank: (server, each) for server in self.servers for each in server.devices}
        object.__setattr__(self, "_homes", homes)

    @property
    def world_size(self) -> int:
        return len(self._homes)

    @property
    def root_host(self) -> str | None:
        """The IP address of rank 0's server, if the table gives one."""
        return self.server_of(0).address

    def server_of(self, rank: int) -> Server:
        return self._homes[rank][0]

    def host_ip(self, rank: int) -> str | None:
        return self.server_of(rank).host_ip

    def host_port(self, rank: int) -> int | None:
        return self._homes[rank][1].host_port

    def interfaces(self, rank: int) -> tuple[Interface, ...]:
        """An endpoint's port is 0 where the table names none."""
        device = self._homes[rank][1]
        wires = map(Wire, range(len(device.addresses))) if device.wires is None else device.wires
        return tuple(_interface(device, wire) for wire in wires)

    def specimens(self) -> list[int]:
        """Ranks that stand for all: two, on different servers, of each way to be wired."""
        kinds: dict[object, dict[str, int]] = defaultdict(dict)
        for rank, (server, device) in self._homes.items():
            wires = device.wires or ()
            outer = tuple(wire for wire in wires if wire.layer or not device.networks)
            families = tuple(":" in device.addresses[wire.slot] for wire in outer)
            if len(kind := kinds[outer, families, device.networks[1:]]) < 2:
                kind.setdefault(server.id, rank)
        return [rank for kind in kinds.values() for rank in kind.values()]


def _interface(device: Device, wire: Wire) -> Interface:
    address = device.addresses[wire.slot]
    port = device.host_port if wire.location == "host" else device.device_port
    return Interface(
        Endpoint(address, port or 0, wire.protocol, wire.location, wire.die, wire.bandwidth),
        wire.layer,
        device.networks[wire.layer] if device.networks else "",
        wire.plane,
        tuple(backup for slot, backup in device.backups if slot == wire.slot),
    )


def _digest(servers: tuple[Server, ...]) -> str:
    # Nodes on different releases compare digests, so this encoding must not change.
    digest = hashlib.sha256()
    wirings: dict[tuple[Wire, ...] | None, int] = {}
    for server in sorted(servers, key=lambda server: server.devices[0].rank):
        devices = [(d.rank, d.id, d.addresses, d.device_port, d.host_port) for d in server.devices]
        digest.update(json.dumps([server.id, server.host_ip, devices]).encode())
        extras = [
            (d.rank, wirings.setdefault(d.wires, len(wirings)), d.networks, d.backups)
            for d in server.devices
            if d.wires is not None or d.backups
        ]
        if extras or server.pod:
            digest.update(json.dumps([server.pod, extras]).encode())
    if wirings:
        digest.update(json.dumps(list(wirings)).encode())
    return digest.hexdigest()
