"""What a join of up to 1,000,000 ranks costs its root and a relay: the real core and frames.

The other nodes are stand-ins that send what a daemon would. Name sizes to run only those.
"""

import gc
import sys
import time
from collections import deque
from dataclasses import dataclass
from random import Random

from ranklink.cli.output import print_table
from ranklinkd.core.context import Config
from ranklinkd.core.node import Node
from ranklinkd.core.records import effects, events, messages
from ranklinkd.core.records.values import Address
from ranklinkd.core.state.roster_index import index
from ranklinkd.edges.runtime.garbage_collection import THRESHOLDS
from ranklinkd.peers import frames
from ranklinkd.peers.v1.peers_pb2 import Batch
from ranklinkd.wire import pieces, rosters

SIZES = 1000, 10_000, 100_000, 1_000_000
RANKS_PER_NODE = 8
PORT = 16600


@dataclass
class Cost:
    sent: int = 0
    received: int = 0
    seconds: float = 0.0
    longest: float = 0.0
    """The longest stretch in which a probe would have had to wait."""


def address(node):
    return f"10.{node >> 16}.{node >> 8 & 255}.{node & 255}"


class Daemon:
    """A core with the work of its links. A link's number is that of the node at its other end."""

    def __init__(self, number):
        served = (Address(address(number), PORT),)
        config = Config(f"node{number}", served, (PORT, PORT), 10.0, rosters.size)
        self.node, self.cost = Node(config, Random(number)), Cost()
        self._host, self._framer = (
            address(number),
            frames.Framer(sending_key=b"", receiving_key=b""),
        )
        self.outbox = deque()

    def _timed(self, action, *arguments):
        started = time.thread_time()
        try:
            return action(*arguments)
        finally:
            seconds = time.thread_time() - started
            self.cost.seconds += seconds
            self.cost.longest = max(self.cost.longest, seconds)

    def _run(self, steps):
        """A millisecond at a time, as the daemon's scheduler does."""

        def take_slice():
            until = time.perf_counter() + 0.001
            while time.perf_counter() < until:
                next(steps)

        try:
            while True:
                self._timed(take_slice)
        except StopIteration as stop:
            return stop.value

    def submit(self, event):
        while event:
            for effect in self._timed(self.node.handle, event, 0.0):
                if isinstance(effect, effects.SendMessage | effects.Dial):
                    self.outbox.append(effect)
            event = self.node.is_busy and events.Tick()

    def link(self, other, target=None):
        self.submit(events.LinkUp(other, f"node{other}", "boot", self._host, target, relays=True))

    def receive(self, other, body):
        def decode():
            # Checking a frame costs what sealing it does.
            yield from self._framer.seal(body)
            whole, decoded = bytearray(), []
            for piece in body:
                whole += piece
                yield
            for envelope in (yield from frames.parse(memoryview(whole))):
                decoded.append((yield from frames.decode(envelope, is_large=False)))
                if isinstance(decoded[-1], messages.Formed):
                    yield from index(decoded[-1].roster)
            return tuple(decoded)

        self.cost.received += frames.MAC_BYTES + pieces.size(body)
        self.submit(events.Received(other, self._run(decode())))

    def flush(self):
        """Yields each roster that it sends, with its link and its bytes."""
        while self.outbox:
            effect = self.outbox.popleft()
            if isinstance(effect, effects.Dial):
                self.link(int(effect.target.node.removeprefix("node")), effect.target)
                continue
            body = self._run(frames.encode(effect.message, effect.queue, compress=True))
            self.cost.sent += pieces.size(self._run(self._framer.seal(body)))
            if isinstance(effect.message, messages.Formed):
                yield effect.connection, effect.message, body


def enrols(node, size, per_node, random):
    batch = Batch()
    enrol = batch.messages.add().enrol
    enrol.job.name, enrol.job.owner, enrol.world_size = "scale", "uid 1000", size
    enrol.endpoints.add(address=address(node), port=PORT, protocol="tcp", location="host")
    enrol.subnets.add(nic="eth0", network="10.0.0.0/8")
    enrol.placement.rdma.SetInParent()
    enrol.can_encrypt, enrol.started = True, random.getrandbits(30)
    first_pid = random.getrandbits(22)
    for rank in range(node * per_node, (node + 1) * per_node):
        enrol.rank, enrol.pid = rank, first_pid + rank % per_node
        enrol.ticket = random.randbytes(12).hex()
        yield batch.SerializeToString()


def batch_of(generation, **message):
    return [Batch(messages=[{"queue": generation, **message}]).SerializeToString()]


def join(size, per_node=RANKS_PER_NODE):
    """Returns the cost to the root and to a relay just below it, and the roster's two sizes."""
    root, nodes, random = Daemon(0), size // per_node, Random(size)
    for node in range(nodes):
        # The root's own ranks enrol over a link too, under another name.
        link = node or nodes
        root.link(link)
        root.receive(link, list(enrols(link if node else 0, size, per_node, random)))
    for link, formed, body in root.flush():
        generation = formed.roster.generation
        assert len(formed.roster.members) == size
        if formed.branch:
            last = link, body
            relayed = {"generation": generation, "branch": formed.branch}
            root.receive(link, batch_of(generation, relayed=relayed))
    running = batch_of(generation, running={"generation": generation})
    for link in range(1, nodes + 1):
        root.receive(link, running)
    relay = Daemon(last[0])
    relay.link(0)
    relay.receive(0, last[1])
    assert list(relay.flush())
    assert relay.node.jobs.known(generation).roster == formed.roster
    return root.cost, relay.cost, relay._run(rosters.size(formed.roster))


def main():
    # As in the daemon, which runs no full collection for memory that its tables account for.
    gc.freeze()
    gc.set_threshold(*THRESHOLDS)
    rows = []
    for size in list(map(int, sys.argv[1:])) or SIZES:
        root, relay, sizes = join(size)
        row = [f"{size:,}", *(f"{each / size:.0f}" for each in sizes)]
        for cost in (root, relay):
            row += [f"{(cost.sent + cost.received) / size:.0f}", f"{1e6 * cost.seconds / size:.0f}"]
            row.append(f"{1000 * cost.longest:.1f}")
        rows.append(row)
        gc.collect()
    each = "B a rank", "us a rank", "longest step, ms"
    roster = "roster: B a rank", "compressed"
    print_table(
        ("ranks", *roster, f"root: {each[0]}", *each[1:], f"relay: {each[0]}", *each[1:]), rows
    )


if __name__ == "__main__":
    main()
