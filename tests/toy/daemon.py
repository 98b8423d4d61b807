"""The daemon's half of a toy transport, whose ranks exchange keys and then XOR a TCP stream."""

from ranklinkd.core.transports.driver import Driver, Pair, Proposal


class Toy(Driver):
    name = "toy"
    label = "the toy transport"
    priority = 50
    exchanges = "key"

    def propose(self, pair: Pair) -> Proposal:
        return Proposal(pair.requested == self.name, pair.route.paths[:1])


if __name__ == "__main__":
    from ranklinkd.core.transports.registry import register
    from ranklinkd.main import main

    register(Toy())
    raise SystemExit(main())
