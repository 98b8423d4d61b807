"""Choosing the endpoint pair for a channel. Both ends run this, and must reach the same pair."""

from dataclasses import replace

from ranklink.errors import InvalidArgument, Unavailable
from ranklinkd.core.model import Lease
from ranklinkd.core.values import Endpoint


def choose_pair(
    operation: str, lease: Lease, peer: int, local: Endpoint | None, remote: Endpoint | None
) -> tuple[Endpoint, Endpoint]:
    """Returns (local, remote): the server's best endpoint that the client has a match for."""
    size = lease.generation.size
    if not 0 <= peer < size:
        raise InvalidArgument.of(operation, "peer", peer, f"a rank from 0 to {size - 1}")
    if peer == lease.rank:
        raise InvalidArgument.of(operation, "peer", peer, "a rank other than the caller's own")
    mine = candidates(operation, "local", lease, lease.rank, local)
    theirs = candidates(operation, "remote", lease, peer, remote)
    is_server = lease.rank < peer
    servers, clients = (mine, theirs) if is_server else (theirs, mine)
    for server in servers:
        for client in clients:
            if server.is_ipv6 == client.is_ipv6:
                return (server, client) if is_server else (client, server)
    raise Unavailable(
        f"{operation}: rank {lease.rank} ({_listed(mine)}) and rank {peer} ({_listed(theirs)}) "
        "have no address family in common; give both daemons a --listen address of one family",
        ranks=[lease.rank, peer],
    )


def candidates(
    operation: str, parameter: str, lease: Lease, rank: int, named: Endpoint | None
) -> tuple[Endpoint, ...]:
    """A rank's endpoints, or the one that `named` means. Only its port may be new."""
    known = lease.generation.roster.site_of(rank).endpoints
    if named is None:
        return known
    for endpoint in known:
        kind = endpoint.address, endpoint.protocol, endpoint.location
        if kind == (named.address, named.protocol, named.location):
            return (replace(endpoint, port=named.port or endpoint.port),)
    raise InvalidArgument.of(
        operation,
        parameter,
        f"{named.location} {named.protocol} {named.address}",
        f"one of rank {rank}'s endpoints: host tcp {_listed(known)}",
    )


def _listed(endpoints: tuple[Endpoint, ...]) -> str:
    return ", ".join(str(endpoint.socket_address) for endpoint in endpoints)
