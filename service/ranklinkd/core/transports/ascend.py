"""Ascend's on-chip NICs, which ranks drive through CANN. docs/guides/ascend.md has the rules."""

from collections.abc import Iterator
from itertools import zip_longest

from ranklink.errors import Unavailable
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.records.values import Endpoint, Engine, Interface, Member, Path
from ranklinkd.core.routing.table_links import TableLink, links
from ranklinkd.core.transports.driver import Driver, Pair, Proposal

# With the three connections, the paths must fit the eight bits of a ticket.
_MAX_PATHS = 4


class Ascend(Driver):
    name = "ascend"
    label = "Ascend NICs"
    priority = 5
    advice = (
        "give each rank a rank table, and libcann_hixl.so and libascendcl.so from CANN 9.1 or "
        "later, which `ranklink doctor` checks"
    )
    gap_note = "an Ascend NIC is left out"
    exchanges = "listeners"
    control_connections = 2
    ranks_listen = True

    def propose(self, pair: Pair) -> Proposal:
        has_cann = any(self.name in transports for transports in pair.rank_transports)
        if not (pair.requested or (has_cann and pair.has_data_path and not pair.names_endpoints)):
            return Proposal(False)
        lower, higher = pair.key.lower, pair.key.higher
        nics = {rank: _nics(pair.roster.members[rank]) for rank in (lower, higher)}
        if found := links(nics[lower], nics[higher], Engine.AICPU):
            ends = list({(a.address, b.address): (a, b) for a, b in _ends(found)}.values())
            paths = (Path(a, b, weight=int(not n)) for n, (a, b) in enumerate(ends[:_MAX_PATHS]))
            return Proposal(True, tuple(paths))
        if not pair.requested:
            return Proposal(False)
        bare = [f"rank {rank} has no Ascend NIC in a rank table" for rank in nics if not nics[rank]]
        return Proposal(False, gaps=tuple(bare) or ("their Ascend NICs share no network",))

    def localize(self, path: Path, listeners: Listeners) -> Path:
        if path.listener is None:
            raise Unavailable("every port in its daemon's port_range is taken")
        return path


def _nics(member: Member) -> list[Interface]:
    """A device's IP address that the host has too belongs to an RDMA NIC."""
    return [
        each._replace(is_absent=False)
        for each in member.interfaces
        if each.is_absent and each.endpoint.location == "device" and each.endpoint.protocol != "ub"
    ]


def _ends(found: list[TableLink]) -> Iterator[tuple[Endpoint, Endpoint]]:
    """The table's links, and then their backups. An end with no backup keeps its own NIC."""
    for link in found:
        yield _endpoint(link.local), _endpoint(link.remote)
    for link in found:
        for mine, theirs in zip_longest(link.local.backups, link.remote.backups):
            yield _endpoint(link.local, mine), _endpoint(link.remote, theirs)


def _endpoint(interface: Interface, backup: str | None = None) -> Endpoint:
    """The table's port is for the device's own NIC. On the backup, another rank may have it."""
    endpoint = interface.endpoint._replace(protocol=Ascend.name)
    return endpoint._replace(address=backup, port=0) if backup else endpoint
