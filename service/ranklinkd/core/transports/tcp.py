"""TCP, which any two ranks with a route can use."""

from ranklinkd.core.transports.driver import Driver, Pair, Proposal


class Tcp(Driver):
    name = "tcp"
    label = "TCP"
    priority = 100
    heals = True
    encrypts = True

    def propose(self, pair: Pair) -> Proposal:
        return Proposal(True, pair.route.paths)
