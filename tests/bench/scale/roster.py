"""What the roster of 100,000 ranks costs a daemon. Each step is timed alone."""

import gc
import time
from functools import partial

from ranklink.cli.output import print_table
from ranklinkd.core.records.messages import Formed
from ranklinkd.core.records.reports import Joined
from ranklinkd.core.records.values import Endpoint, Interface, Member, Roster, Site, Subnet
from ranklinkd.core.state.tables import Generation
from ranklinkd.core.work import finish
from ranklinkd.edges.api import responses
from ranklinkd.peers.frames import Framer
from tests.tools.frames import pack, unpack
from tests.tools.root_load import RANKS_PER_NODE

RANKS = 100_000


def address(plane, number):
    return f"10.{2 * plane + (number >> 16)}.{number >> 8 & 255}.{number & 255}"


def roster(addresses):
    def member(rank):
        interfaces = tuple(
            Interface(Endpoint(address(1 + n, rank), 16600, location="device"), 1, "all", str(n))
            for n in range(addresses)
        )
        return Member(rank // RANKS_PER_NODE, 1 << 20, f"{rank:016x}", 1 << 30, interfaces)

    sites = tuple(
        Site(f"node{n}", (Endpoint(address(0, n), 16600),), (Subnet("eth0", "10.0.0.0/16"),))
        for n in range(RANKS // RANKS_PER_NODE)
    )
    return Roster("generation", "job", "node0", sites, tuple(map(member, range(RANKS))))


def timed(step):
    started = time.process_time()
    return step(), f"{1000 * (time.process_time() - started):.0f}"


def answer(roster):
    return b"".join(finish(responses.joined(Joined("lease", 0, roster))))


def measure(addresses):
    formed = Formed(roster(addresses), "owner")
    link = partial(Framer, sending_key=b"key", receiving_key=b"key")
    _, first = timed(lambda: pack(link(), formed))
    frame, further = timed(lambda: pack(link(), formed))
    learnt, learning = timed(lambda: Generation(unpack(link(), frame, True)[0].roster, "owner"))
    assert learnt.roster == formed.roster
    _, answering = timed(lambda: answer(learnt.roster))
    return [addresses, f"{len(frame) / 2**20:.1f}", first, further, learning, answering]


def main():
    # As in the daemon, no full collection comes in the middle of a step.
    gc.disable()
    headings = "MiB", "root: first node ms", "each other", "node: learning", "each rank"
    print_table(("table addresses a rank", *headings), [measure(0), measure(4)])


if __name__ == "__main__":
    main()
