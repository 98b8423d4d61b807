"""What a rank table says, whatever its format. Addresses are in their canonical spelling."""

import hashlib
import json
from dataclasses import dataclass, field

from ranklinkd.addresses import canonical_ip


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

    def __post_init__(self) -> None:
        # Eager, so that the cost falls on the thread that parses and not on the event loop.
        object.__setattr__(self, "digest", _digest(self.servers))

    @property
    def world_size(self) -> int:
        return sum(len(server.devices) for server in self.servers)

    @property
    def root_host(self) -> str | None:
        """The IP address of rank 0's server, if the table gives one."""
        server = next(server for server in self.servers if server.devices[0].rank == 0)
        return server.host_ip or canonical_ip(server.id)


def _digest(servers: tuple[Server, ...]) -> str:
    # Nodes on different releases compare digests, so this encoding must not change.
    digest = hashlib.sha256()
    for server in sorted(servers, key=lambda server: server.devices[0].rank):
        devices = [(d.rank, d.id, d.addresses, d.device_port, d.host_port) for d in server.devices]
        digest.update(json.dumps([server.id, server.host_ip, devices]).encode())
    return digest.hexdigest()
