"""This machine's addresses, and the NICs that have them."""

import socket
from collections.abc import Iterator
from ipaddress import ip_address, ip_interface

import psutil

from ranklinkd.core.records.values import Address, HostAddress, Subnet


def addresses() -> tuple[HostAddress, ...]:
    """Leaves out NICs that are switched off, and IPv6 zones, which differ between hosts."""
    return tuple(_addresses())


def _addresses() -> Iterator[HostAddress]:
    stats = psutil.net_if_stats()
    for label, entries in psutil.net_if_addrs().items():
        # An alias, such as eth0:1, is no NIC of its own.
        nic = label.partition(":")[0]
        if nic not in stats or "up" not in stats[nic].flags.split(","):
            continue
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                host = entry.address.partition("%")[0]
                subnet = Subnet(nic, _network(host, entry.netmask))
                yield HostAddress(host, subnet, max(stats[nic].speed, 0))


def _network(host: str, netmask: str | None) -> str:
    """The subnet, or "" if two machines that share it need not be connected."""
    if not netmask or ip_address(host).is_loopback or ip_address(host).is_link_local:
        return ""
    return str(ip_interface(f"{host}/{int(ip_address(netmask)).bit_count()}").network)


def _lacks_zone(host: str) -> bool:
    return ":" in host and "%" not in host and ip_address(host).is_link_local


def with_zone(host: str) -> str:
    """Adds the zone to one of this machine's addresses, if it is IPv6 link-local."""
    nics = (
        [each.subnet.nic for each in addresses() if each.address == host]
        if _lacks_zone(host)
        else []
    )
    return f"{host}%{nics[0]}" if nics else host


def with_each_zone(address: Address) -> list[Address]:
    """Another machine's address or, if it is IPv6 link-local, a copy for each local zone."""
    if not _lacks_zone(address.host):
        return [address]
    nics = dict.fromkeys(each.subnet.nic for each in addresses() if _lacks_zone(each.address))
    return [Address(f"{address.host}%{nic}", address.port) for nic in nics] or [address]
