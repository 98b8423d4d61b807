"""Which addresses this daemon accepts and dials, and its keys. A reload changes them in place."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_address

from ranklink.errors import PermissionDenied
from ranklinkd.core.records.values import Address
from ranklinkd.peers.handshake import Identity


@dataclass
class Policy:
    identity: Identity
    allowed_networks: tuple[IPv4Network | IPv6Network, ...]
    served: tuple[Address, ...]
    """The node's listen addresses. It connects only from these."""

    def allows(self, host: str) -> bool:
        """Loopback is always allowed: it carries this node's own TCP channels."""
        if not self.allowed_networks:
            return True
        address = ip_address(host.partition("%")[0])
        return address.is_loopback or any(address in network for network in self.allowed_networks)

    def check_dial(self, address: Address) -> None:
        if not self.allows(address.host):
            raise PermissionDenied(
                f"node {self.identity.node} may not dial {address}, which is outside its "
                f"allowed_networks ({', '.join(map(str, self.allowed_networks))}); "
                "use an address inside them, or ask the operator to add its network"
            )
