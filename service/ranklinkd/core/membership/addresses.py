"""Chooses the addresses that a joining rank may use, from its rank table and its node."""

from dataclasses import replace
from ipaddress import ip_address

from ranklink.errors import InvalidArgument, Unavailable
from ranklink.nic_filter import NicFilter
from ranklinkd.core.context import Context
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.records.events import Join
from ranklinkd.core.records.values import AddressFilter, Interface, Placement


def choose_addresses(context: Context, listeners: Listeners, request: Join) -> Placement:
    offered = {endpoint.address: endpoint.port for endpoint in listeners.offered()}
    low, high = context.config.port_range
    refused: set[int] = set()

    def allowed(port: int) -> int:
        if not port or low <= port <= high:
            return port
        refused.add(port)
        return 0

    def resolve(interface: Interface) -> Interface:
        endpoint = interface.endpoint
        if endpoint.address not in offered:
            return interface._replace(is_absent=True)
        port = allowed(endpoint.port) or offered[endpoint.address]
        return interface._replace(endpoint=endpoint._replace(port=port))

    table = request.placement
    hosts = _filter_hosts(context, listeners, request.address_filter)
    hosts = hosts or tuple(host for host in table.hosts if host in offered)
    is_narrowed = bool(hosts)
    hosts = _narrow_for_nccl(context, listeners, request, hosts)
    # Every rank gets every other's options, which a node with no RDMA port can spare them.
    if rdma := request.rdma if listeners.rdma else None:
        names_devices = bool(rdma.devices) and not rdma.devices_from_nccl
        rdma = replace(rdma, ignores_hosts=bool(hosts) and (names_devices or not is_narrowed))
    interfaces, host_port = tuple(map(resolve, table.interfaces)), allowed(table.host_port)
    note = ", and ".join(
        f"port {port} is outside the port_range of {low}-{high}" for port in sorted(refused)
    )
    if note:
        context.log("warning", "using the daemon's own port", job=request.job, reason=note)
    return Placement(interfaces, hosts, host_port, note, table.pod, rdma)


def _narrow_for_nccl(
    context: Context, listeners: Listeners, request: Join, hosts: tuple[str, ...]
) -> tuple[str, ...]:
    """NCCL_SOCKET_IFNAME may be set for NCCL's sake alone, so it never fails a join."""
    asked = request.address_filter
    is_overridden = asked.host_address or asked.interfaces or request.placement.hosts
    if is_overridden or not asked.nccl_interfaces:
        return hosts
    reachable = [
        host
        for host in hosts or (endpoint.address for endpoint in listeners.offered())
        if not (ip_address(host).is_loopback or ip_address(host).is_link_local)
    ]
    names = NicFilter.parse_as_nccl(asked.nccl_interfaces)
    kept = tuple(host for host in reachable if names.allows(listeners.subnet(host).nic))
    if reachable and not kept:
        reason = f"{asked.nccl_interfaces!r} matches no interface that other nodes can reach"
        context.log("warning", "ignoring NCCL_SOCKET_IFNAME", job=request.job, reason=reason)
    return kept or hosts


def _filter_hosts(
    context: Context, listeners: Listeners, address_filter: AddressFilter
) -> tuple[str, ...]:
    if not (address_filter.host_address or address_filter.interfaces or address_filter.family):
        return ()
    nics = {host: listeners.subnet(host).nic for host in listeners.addresses()}
    matches = _matching(nics, address_filter)
    if served := tuple(filter(listeners.serves, matches)):
        return served
    # Settings that were meant for a cluster must not stop a job on a private daemon.
    if matches and all(ip_address(each.host).is_loopback for each in context.config.served):
        return ()
    asked = (
        f"the address {address_filter.host_address} (HCCL_IF_IP)"
        if address_filter.host_address
        else " and ".join(
            f"the {what} {value!r} ({setting})"
            for what, value, setting in (
                ("interfaces", address_filter.interfaces, "HCCL_SOCKET_IFNAME"),
                ("family", address_filter.family, "HCCL_SOCKET_FAMILY"),
            )
            if value
        )
    )
    has = ", ".join(f"{host} on {nic}" for host, nic in nics.items() if listeners.serves(host))
    raise Unavailable(
        f"join: no address that node {context.node} serves matches {asked}; it serves {has}; "
        "change that setting, or the daemon's --listen",
        node=context.node,
    )


def _matching(nics: dict[str, str], address_filter: AddressFilter) -> list[str]:
    """`nics` maps addresses to NIC names. The result follows the order of the filter's names."""
    if address_filter.host_address:
        return [host for host in nics if host == address_filter.host_address]
    if address_filter.family not in ("", "ipv4", "ipv6"):
        raise InvalidArgument.of("join", "family", address_filter.family, "'ipv4' or 'ipv6'")
    hosts = [
        host for host in nics if address_filter.family in ("", "ipv6" if ":" in host else "ipv4")
    ]
    if not (text := address_filter.interfaces):
        return hosts
    is_exact = text.removeprefix("^").startswith("=")
    names = [name.strip() for name in text.removeprefix("^").removeprefix("=").split(",")]
    if not any(names):
        expected = "names of interfaces, as in 'eth', '=eth0,eth1' or '^docker'"
        raise InvalidArgument.of("join", "interfaces", text, expected)
    named = dict.fromkeys(
        host
        for name in filter(None, dict.fromkeys(names))
        for host in hosts
        if (nics[host] == name if is_exact else nics[host].startswith(name))
    )
    return [host for host in hosts if host not in named] if text.startswith("^") else list(named)
