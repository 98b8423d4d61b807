"""What a rank table says, whatever its format. Addresses are in their canonical spelling."""

import hashlib
import json
from dataclasses import dataclass, field

from ranklinkd.addresses import canonical_ip
from ranklinkd.core.values import Endpoint, Interface


@dataclass(frozen=True, slots=True)
class Device:
    """One rank's device, and the ports that the rank asks for on its device and host NICs."""

    rank: int
    id: int
    addresses: tuple[str, ...] = ()
    device_port: int | None = None
    host_port: int | None = None


@dataclass(frozen=True, slots=True)
class Server:
    """One host. `devices` are in rank order."""

    id: str
    host_ip: str | None
    devices: tuple[Device, ...]

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(device.rank for device in self.devices)


@dataclass(frozen=True, slots=True)
class RankTable:
    """A checked table: `servers`, in file order, hold each of the ranks 0..N-1 once.

    Two tables have the same `digest` when they put the same ranks on the same servers, devices,
    addresses and ports, in whatever order and spelling.
    """

    format: str
    servers: tuple[Server, ...]
    digest: str = field(init=False)
    _homes: dict[int, tuple[Server, Device]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Eager, so that the cost falls on the thread that parses and not on the event loop.
        object.__setattr__(self, "digest", _digest(self.servers))
        homes = {each.rank: (server, each) for server in self.servers for each in server.devices}
        object.__setattr__(self, "_homes", homes)

    @property
    def world_size(self) -> int:
        return len(self._homes)

    @property
    def root_host(self) -> str | None:
        """The IP address of rank 0's server, if the table gives one."""
        return self.host_ip(0) or canonical_ip(self._homes[0][0].id)

    def host_ip(self, rank: int) -> str | None:
        return self._homes[rank][0].host_ip

    def host_port(self, rank: int) -> int | None:
        return self._homes[rank][1].host_port

    def interfaces(self, rank: int) -> tuple[Interface, ...]:
        """An endpoint's port is 0 where the table names none."""
        device = self._homes[rank][1]
        return tuple(
            Interface(Endpoint(address, device.device_port or 0, location="device"))
            for address in device.addresses
        )


def _digest(servers: tuple[Server, ...]) -> str:
    # Nodes on different releases compare digests, so this encoding must not change.
    digest = hashlib.sha256()
    for server in sorted(servers, key=lambda server: server.devices[0].rank):
        devices = [(d.rank, d.id, d.addresses, d.device_port, d.host_port) for d in server.devices]
        digest.update(json.dumps([server.id, server.host_ip, devices]).encode())
    return digest.hexdigest()
