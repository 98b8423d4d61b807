"""The network interfaces that the daemon serves, and whether other nodes can use them."""

from collections.abc import Iterator
from ipaddress import ip_address

from ranklink.cli.doctor.finding import Finding, fault, ok, warning
from ranklink.v1.node_pb2 import DescribeHostResponse, Interface


def check(host: DescribeHostResponse) -> Iterator[Finding]:
    outward = [nic for nic in host.interfaces if not ip_address(nic.addresses[0]).is_loopback]
    # A host often has a spare that is down, such as an empty container bridge.
    has_another = any(nic.up for nic in outward)
    for nic in host.interfaces:
        if nic.up:
            yield ok("nic.ok", _describe(nic))
        else:
            fix = f"run `ip link set {nic.name} up` and check its cable, or leave it out of listen"
            yield (warning if has_another else fault)("nic.down", _describe(nic), fix)
    for address in host.lost_addresses:
        text = f"the daemon listens on {address}, which no interface has"
        yield fault("nic.address_lost", text, "restore the address, or change listen and restart")
    if not host.has_key:
        text = "the daemon has no cluster key, so it serves this node alone"
        fix = "for several nodes, give each the same key_file, made by `ranklink keygen`"
        yield warning("network.no_key", text, fix)
    elif not outward and not host.lost_addresses:
        text = "the daemon is served by loopback alone, so no other host can reach it"
        fix = "for several hosts, give this one an address that listen covers, and restart"
        yield warning("network.loopback_only", text, fix)


def _describe(nic: Interface) -> str:
    speed = f", {nic.speed / 1000:g} Gbit/s" if nic.speed else ""
    state = "up" if nic.up else "down"
    return f"{nic.name} is {state}: {', '.join(nic.addresses)}, MTU {nic.mtu}{speed}"
