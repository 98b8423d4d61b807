"""RDMA. A queue pair cannot change process, so the ranks make them and exchange their numbers."""

from functools import partial

from ranklink.errors import Unavailable
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.records.values import Path
from ranklinkd.core.routing import rdma_ports
from ranklinkd.core.transports.driver import Driver, Pair, Proposal


class Rdma(Driver):
    name = "rdma"
    label = "RDMA"
    priority = 20
    advice = "see `ranklink nics`"
    gap_note = "an RDMA path is left out"
    exchanges = "queue pairs"

    def propose(self, pair: Pair) -> Proposal:
        roster, lower, higher = pair.roster, pair.key.lower, pair.key.higher
        has_ports = roster.site_of(lower).rdma or roster.site_of(higher).rdma
        if not (pair.requested or (has_ports and pair.has_data_path and not pair.is_local)):
            return Proposal(False)
        choose = partial(
            rdma_ports.choose,
            roster,
            lower,
            higher,
            pair.route.paths,
            is_named=pair.names_endpoints,
        )
        route = choose(honours_nccl=True)
        # What was set for NCCL's sake may cost a channel its RDMA, but must not fail it.
        if pair.requested and not route.paths and (wider := choose(honours_nccl=False)).paths:
            route = wider._replace(remarks=("NCCL's variables are ignored: they leave no path",))
        return Proposal(bool(route.paths), *route)

    def localize(self, path: Path, listeners: Listeners) -> Path:
        # The roster may be out of date: a port can go down, and a GID can move in its table.
        for each in listeners.rdma:
            if each.address == path.local.address:
                return path._replace(nic=each.nic)
        raise Unavailable("its RDMA port is not active")
