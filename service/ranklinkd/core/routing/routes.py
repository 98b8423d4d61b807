"""Applies selection.py to a running job. All nodes have the same roster, and so get one answer."""

from functools import cache, partial

from ranklink.errors import Unavailable
from ranklinkd.core.records.values import (
    Endpoint,
    Engine,
    Interface,
    Path,
    Roster,
    Route,
    Site,
)
from ranklinkd.core.routing.selection import select
from ranklinkd.core.routing.table_links import RankAddresses, RankLayout, representatives


class Routes:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._layouts: dict[str, RankLayout] = {}
        """By the root node's address that the other node reaches it at."""
        self._sample = cache(lambda: representatives(roster.members))

    def interfaces(self, rank: int) -> list[Interface]:
        """The interfaces at which a rank can be reached, the preferred one first."""
        end = self._addresses_of("", rank)
        present = [each for each in end.interfaces if not each.is_absent]
        present.sort(key=lambda each: (-each.layer, -each.endpoint.bandwidth))
        return [*present, *end.hosts]

    def between(self, rank: int, peer: int, engine: Engine) -> Route:
        """The paths that TCP would take: a channel's key does not depend on its transport."""
        roster = self._roster
        mine, theirs = roster.site_of(rank), roster.site_of(peer)
        facing = ""
        if roster.root in (mine.node, theirs.node):
            facing = mine.root_address or theirs.root_address
        if facing not in self._layouts:
            addresses_of = partial(self._addresses_of, facing)
            self._layouts[facing] = RankLayout(len(roster.members), addresses_of, self._sample)
        try:
            chosen = select(
                self._layouts[facing], "create_channel", rank, peer, engine, may_share_memory=False
            )
        except Unavailable:
            for each in (rank, peer):
                self._check_has_hosts(each)
            raise
        links = chosen.links[:1] if mine is theirs else chosen.links
        paths = (Path(k.local.endpoint, k.remote.endpoint, k.bandwidth) for k in links)
        notes = (
            f"rank {each} uses its daemon's own port: the rank table's {note}"
            for each in sorted((rank, peer))
            if (note := roster.members[each].note)
        )
        k = chosen.routed
        routed = Path(_served(mine, k.local), _served(theirs, k.remote)) if k else None
        return Route(tuple(paths), "; ".join(filter(None, (chosen.downgrade, *notes))), routed)

    def _check_has_hosts(self, rank: int) -> None:
        if not self._addresses_of("", rank).hosts:
            raise Unavailable(
                f"create_channel: rank {rank} may use only "
                f"{', '.join(self._roster.members[rank].hosts)}, which other nodes cannot reach; "
                "change its HCCL_IF_IP, HCCL_SOCKET_IFNAME or HCCL_SOCKET_FAMILY",
                ranks=[rank],
            )

    def _addresses_of(self, facing: str, rank: int) -> RankAddresses:
        member, site = self._roster.members[rank], self._roster.site_of(rank)
        lead = facing if facing and site.node == self._roster.root else site.endpoints[0].address
        order = member.hosts or [endpoint.address for endpoint in site.endpoints]
        own = sorted(
            (
                each
                for each in zip(site.endpoints, site.subnets, strict=True)
                if each[0].address in order
            ),
            key=lambda each: (each[0].address != lead, order.index(each[0].address)),
        )
        hosts, nics = [], set()
        for endpoint, subnet in own:
            # A second address on one NIC would add no bandwidth.
            network = "" if subnet.nic in nics else subnet.network
            nics.add(subnet.nic)
            port = member.host_port or endpoint.port
            hosts.append(Interface(endpoint._replace(port=port), network=network))
        return RankAddresses(site.node, member.interfaces, tuple(hosts))


def _served(site: Site, host: Interface) -> Endpoint:
    """With the daemon's own port, which needs no listener to be opened."""
    return next(each for each in site.endpoints if each.address == host.endpoint.address)
