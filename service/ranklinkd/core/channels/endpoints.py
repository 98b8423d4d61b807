"""Chooses a channel's endpoint pair. Both ends run this, and must reach the same pair."""

from itertools import product

from ranklink.errors import InvalidArgument, Unavailable
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.records.values import ChannelSpec, Endpoint, Interface, Path, Route
from ranklinkd.core.state.tables import Lease
from ranklinkd.core.transports.registry import DRIVERS


def choose_route(operation: str, lease: Lease, spec: ChannelSpec) -> Route:
    """The route that routing/ chooses or, if the spec names an endpoint, one path through it."""
    size, peer = lease.generation.size, spec.peer
    if not 0 <= peer < size:
        raise InvalidArgument.of(operation, "peer", peer, f"a rank from 0 to {size - 1}")
    if peer == lease.rank:
        raise InvalidArgument.of(operation, "peer", peer, "a rank other than the caller's own")
    if not (spec.local or spec.remote):
        return lease.route_to(peer, spec.engine)
    mine = candidates(operation, "local", lease, lease.rank, spec.local)
    theirs = candidates(operation, "remote", lease, peer, spec.remote)
    pairs = [(a, b) for a, b in product(mine, theirs) if a.endpoint.is_ipv6 == b.endpoint.is_ipv6]
    if not pairs:
        raise Unavailable(
            f"{operation}: rank {lease.rank} ({_listed(mine)}) and rank {peer} ({_listed(theirs)}) "
            "have no address family in common; give both daemons a --listen address of one family",
            ranks=[lease.rank, peer],
        )
    local, remote = min(pairs, key=lambda pair: _distance(*pair))
    return Route((Path(local.endpoint, remote.endpoint),))


def check_port(
    operation: str, parameter: str, lease: Lease, local: Endpoint, listeners: Listeners
) -> None:
    """A port that the rank does not have already must be one that the daemon may open."""
    generation = lease.generation
    own = (
        *generation.roster.site_of(lease.rank).endpoints,
        *(each.endpoint for each in generation.routes.interfaces(lease.rank)),
    )
    if local.socket_address not in (endpoint.socket_address for endpoint in own):
        listeners.check_port(operation, parameter, local)


def _distance(a: Interface, b: Interface) -> tuple[bool, bool]:
    is_linked = (a.layer, a.network, a.plane) == (b.layer, b.network, b.plane)
    is_alike = a.endpoint.location == b.endpoint.location
    return not (is_linked and a.network), not is_alike


def candidates(
    operation: str, parameter: str, lease: Lease, rank: int, named: Endpoint | None
) -> list[Interface]:
    """A rank's interfaces, or the one that `named` means. `named` may give another port."""
    known = lease.generation.routes.interfaces(rank)
    if named is None:
        return known
    if named.protocol in DRIVERS and DRIVERS[named.protocol].exchanges:
        # A channel's key does not depend on its transport. The address selects the NIC.
        named = Endpoint(named.address, named.port)
    # A bare address defaults to "host", so that location also matches a device's address.
    found = [
        each
        for each in known
        if (each.endpoint.address, each.endpoint.protocol) == (named.address, named.protocol)
        and named.location in ("host", each.endpoint.location)
    ]
    if not found:
        raise InvalidArgument.of(
            operation,
            parameter,
            f"{named.location} {named.protocol} {named.address}",
            f"one of rank {rank}'s endpoints: {_listed(known)}",
        )
    exact = named.location, named.port
    best = next((e for e in found if (e.endpoint.location, e.endpoint.port) == exact), found[0])
    port = named.port or best.endpoint.port
    return [best._replace(endpoint=best.endpoint._replace(port=port))]


def _listed(interfaces: list[Interface]) -> str:
    endpoints = (each.endpoint for each in interfaces)
    return ", ".join(f"{e.location} {e.protocol} {e.socket_address}" for e in endpoints)
