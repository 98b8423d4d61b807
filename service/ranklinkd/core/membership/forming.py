"""Makes the roster of the ranks that a root has gathered, in steps."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from ranklink.errors import Error, InvalidArgument, Unavailable
from ranklinkd.core.context import Context
from ranklinkd.core.limits import ROSTER_BYTES, ROSTER_LINK_BYTES
from ranklinkd.core.network.links import Links
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.records.messages import Enrol
from ranklinkd.core.records.values import Interface, Member, Roster, Site
from ranklinkd.core.state.roster_index import index
from ranklinkd.core.wording import CANNOT_ENCRYPT, MAX_RANKS
from ranklinkd.core.work import Steps, chunks


class Arrival(Protocol):
    node: str
    enrol: Enrol


@dataclass(eq=False, repr=False)
class RosterMaker:
    _context: Context
    _links: Links
    _listeners: Listeners

    def make(self, generation: str, job: str, ranks: Mapping[int, Arrival]) -> Steps[Roster]:
        """Raises an Error if the job cannot span its nodes."""
        here, sites = self._context.node, dict[str, Site]()
        root_addresses: dict[str, None] = {}
        networks: dict[tuple[int, str], set[str]] = defaultdict(set)
        is_encrypted, unable, old_node = self._context.config.encrypt, list[Arrival](), ""
        for numbers in chunks(range(len(ranks))):
            for arrival in map(ranks.__getitem__, numbers):
                node, enrol = arrival.node, arrival.enrol
                facing = self._links.local_host(node) or ""
                if node not in sites:
                    root_addresses[facing] = None
                    old_node = node if self._links.lacks_relaying(node) else old_node
                sites[node] = Site(node, enrol.endpoints, enrol.subnets, facing, enrol.rdma)
                for each in enrol.placement.interfaces:
                    networks[each.layer, each.network].add(node)
                is_encrypted |= enrol.encrypt
                if not enrol.can_encrypt and len(unable) < MAX_RANKS:
                    unable.append(arrival)
            yield
        # Only now is it known which addresses the other nodes reach this one at.
        sites[here] = self._listeners.site(*filter(None, root_addresses))
        if len(sites) > 1 and is_encrypted and unable:
            raise _cannot_encrypt(job, unable)
        members = yield from _members(ranks, list(sites), networks)
        roster = Roster(
            generation, job, here, tuple(sites.values()), members, encrypted=is_encrypted
        )
        if len(sites) > 1:
            _check_size(roster, *(yield from self._context.config.roster_size(roster)), old_node)
        yield from index(roster)
        return roster


def _members(
    ranks: Mapping[int, Arrival], nodes: list[str], networks: Mapping[tuple[int, str], set[str]]
) -> Steps[tuple[Member, ...]]:
    sites: dict[str, int] = {}
    for numbers in chunks(range(len(nodes))):
        sites.update((nodes[number], number) for number in numbers)
        yield

    def member(arrival: Arrival) -> Member:
        interfaces = arrival.enrol.placement.interfaces
        # Most of a large table is each server's internal cabling, which no daemon uses.
        useful = tuple(
            each
            for each in interfaces
            if not each.is_absent or len(networks[each.layer, each.network]) > 1
        )
        # One interface is kept, to show that the rank has a table.
        return member_of(arrival.enrol, sites[arrival.node], useful or interfaces[:1])

    members: list[Member] = []
    for numbers in chunks(range(len(ranks))):
        members += (member(ranks[rank]) for rank in numbers)
        yield
    return tuple(members)


def member_of(enrol: Enrol, site: int, interfaces: tuple[Interface, ...]) -> Member:
    placement, process = enrol.placement, (enrol.pid, enrol.ticket, enrol.started)
    hosts = placement.hosts, placement.host_port
    note, pod, rdma = placement.note, placement.pod, placement.rdma
    return Member(site, *process, interfaces, *hosts, note, pod=pod, rdma=rdma)


def _cannot_encrypt(job: str, unable: list[Arrival]) -> Error:
    first = unable[0]
    return Unavailable(
        f"join: job {job!r} must be encrypted, but rank {first.enrol.rank} on node "
        f"{first.node} {CANNOT_ENCRYPT}",
        ranks=[each.enrol.rank for each in unable],
        node=first.node,
    )


def _check_size(roster: Roster, plain: int, compressed: int, old_node: str) -> None:
    fix = "use fewer ranks, or a rank table with fewer addresses that lead to other nodes"
    if plain > ROSTER_BYTES:
        size, limit = plain, ROSTER_BYTES
    elif compressed > ROSTER_LINK_BYTES:
        size, limit = compressed, ROSTER_LINK_BYTES
    elif old_node and plain > ROSTER_LINK_BYTES:
        size, limit = plain, ROSTER_LINK_BYTES
        fix = f"upgrade the daemons that cannot take it compressed, such as node {old_node}'s"
    else:
        return
    raise InvalidArgument(
        f"join: the roster of job {roster.job!r} takes {size} bytes for {len(roster.members)} "
        f"ranks; expected at most {limit}: {fix}"
    )
