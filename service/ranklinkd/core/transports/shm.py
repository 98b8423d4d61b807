"""Shared memory, between two ranks on one node."""

from ranklink.errors import Unavailable
from ranklinkd.core.records.values import Roster
from ranklinkd.core.transports.driver import Driver, Pair, Proposal


class Shm(Driver):
    name = "shm"
    label = "shared memory"
    priority = 10
    shares_memory = True

    def propose(self, pair: Pair) -> Proposal:
        # If it was requested and the memory cannot be made, that failure gives the best message.
        return Proposal(pair.is_local and (pair.can_share_memory or bool(pair.requested)))

    def check_request(self, roster: Roster, rank: int, peer: int) -> None:
        here, there = roster.site_of(rank).node, roster.site_of(peer).node
        if here != there:
            raise Unavailable(
                f"create_channel: shm needs both ranks on one node, but rank {rank} is on {here} "
                f"and rank {peer} on {there}; ask for tcp, or leave the choice to the daemon",
                ranks=[peer],
                node=there,
            )
