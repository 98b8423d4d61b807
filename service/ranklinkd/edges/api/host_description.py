"""Answers DescribeHost. The daemon does, since a client in a container sees other interfaces."""

import resource
import socket
from collections.abc import Sequence
from ipaddress import ip_address

import psutil

from ranklink.v1.node_pb2 import DescribeHostResponse, Interface
from ranklinkd.core.network.listeners import covers, is_implied
from ranklinkd.core.records.values import Address


def describe(node: str, served: Sequence[Address], *, has_key: bool) -> DescribeHostResponse:
    interfaces = interfaces_of(served)
    found = {address for interface in interfaces for address in interface.addresses}
    named = (host for host, _ in served if not ip_address(host).is_unspecified)
    outward = (
        Address(host, each.port)
        for each in served
        for interface in interfaces
        for host in interface.addresses
        if interface.up and covers(each, host)
        if host == each.host or is_implied(host, with_loopback=False)
    )
    return DescribeHostResponse(
        root=f"{node}={','.join(map(str, outward))}",
        descriptors=psutil.Process().num_fds(),
        descriptor_limit=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        has_key=has_key,
        interfaces=interfaces,
        lost_addresses=sorted(set(named) - found),
    )


def interfaces_of(served: Sequence[Address]) -> list[Interface]:
    addresses = psutil.net_if_addrs()
    interfaces = []
    for name, stats in sorted(psutil.net_if_stats().items()):
        hosts = [
            entry.address
            for entry in addresses.get(name, ())
            if entry.family in (socket.AF_INET, socket.AF_INET6)
        ]
        if "loopback" in stats.flags:
            # The loopback interface accepts all of 127.0.0.0/8, but lists only one address.
            hosts += [host for host, _ in served if ip_address(host).is_loopback]
        if covered := [host for host in dict.fromkeys(hosts) if _is_served(host, served)]:
            speed = max(stats.speed, 0)
            interfaces.append(
                Interface(name=name, up=stats.isup, addresses=covered, mtu=stats.mtu, speed=speed)
            )
    return interfaces


def _is_served(host: str, served: Sequence[Address]) -> bool:
    """A link-local address is offered to no peer, unless `listen` names it."""
    if ip_address(host).is_link_local:
        return any(host == address.host for address in served)
    return any(covers(address, host) for address in served)
