"""The addresses at which ranks are reached."""

from dataclasses import dataclass, replace
from ipaddress import ip_address
from typing import Self
from urllib.parse import urlsplit

from ranklink._base import checks
from ranklink.errors import InvalidArgument
from ranklink.v1 import types_pb2

_MAX_PORT = 65535


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """Where a rank is reached. `die` and the relative `bandwidth` come from a rank table."""

    address: str
    port: int = 0
    """0 means the port that the node's daemon serves."""
    protocol: str = "tcp"
    location: str = "host"
    die: int = 0
    bandwidth: int = 1

    @classmethod
    def _from_wire(cls, wire: types_pb2.Endpoint) -> Self:
        return cls(**{name: getattr(wire, name) for name in cls.__dataclass_fields__})

    def __str__(self) -> str:
        host = f"[{self.address}]" if ":" in self.address else self.address
        return f"{host}:{self.port}" if self.port else self.address


def endpoints_of(member: types_pb2.Member, site: types_pb2.Site) -> list[Endpoint]:
    """A rank's endpoints: its rank table's, outermost layer first; its node's; its RDMA ports."""
    present = [each for each in member.interfaces if not each.is_absent]
    present.sort(key=lambda each: (-each.layer, -each.endpoint.bandwidth))
    own = [Endpoint._from_wire(each) for each in site.endpoints]
    order = list(member.hosts) or [each.address for each in own]
    hosts = [replace(e, port=member.host_port or e.port) for e in own if e.address in order]
    hosts.sort(key=lambda each: (each.address != own[0].address, order.index(each.address)))
    tabled = (Endpoint._from_wire(each.endpoint) for each in present)
    rdma = (
        Endpoint(address=each.address, protocol="rdma", location="device", bandwidth=each.speed)
        for each in site.rdma
    )
    return list(dict.fromkeys([*tabled, *hosts, *rdma]))


def to_wire(operation: str, parameter: str, given: object) -> types_pb2.Endpoint | None:
    if given is None:
        return None
    endpoint = _parse(given.strip()) if isinstance(given, str) else given
    if not isinstance(endpoint, Endpoint):
        expected = "an Endpoint, 'ADDRESS', 'ADDRESS:PORT' or '[IPV6]:PORT'"
        raise InvalidArgument.of(operation, parameter, given, expected)
    return types_pb2.Endpoint(
        address=str(endpoint.address),
        port=checks.integer(operation, f"{parameter}'s port", endpoint.port, 0, _MAX_PORT),
        protocol=str(endpoint.protocol),
        location=str(endpoint.location),
    )


def _parse(text: str) -> Endpoint | None:
    try:
        is_bare_ipv6 = text.count(":") > 1 and not text.startswith("[")
        parts = urlsplit(f"//[{text}]" if is_bare_ipv6 else f"//{text}")
        return Endpoint(address=str(ip_address(parts.hostname or "")), port=parts.port or 0)
    except ValueError:
        return None
