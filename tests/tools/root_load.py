"""What a job's life costs its root, with the real core and the real frames in simulation."""

import time
from collections import defaultdict
from dataclasses import dataclass

from ranklinkd.core.records import effects, events
from ranklinkd.core.records.messages import Ping
from ranklinkd.core.records.values import ChannelSpec
from ranklinkd.peers.frames import Framer
from tests.tools.frames import pack, unpack
from tests.tools.simulation import Cluster

RANKS_PER_NODE = 8


@dataclass
class Load:
    """Sent and received together. Pings are left out, as they go with time and not with work."""

    messages: int = 0
    nbytes: int = 0
    seconds: float = 0.0


class Meter:
    def __init__(self, node):
        self.load = Load()
        self._handle, node.handle = node.handle, self._measure
        self._framer = Framer(sending_key=b"key", receiving_key=b"key")

    def _pack(self, framer, messages):
        messages = [each for each in messages if not isinstance(each, Ping)]
        frames = [pack(framer, *messages)] if messages else []
        self.load.messages += len(messages)
        self.load.nbytes += sum(map(len, frames))
        return frames

    def _measure(self, event, now):
        link = Framer(sending_key=b"key", receiving_key=b"key")
        frames = self._pack(link, event.messages) if isinstance(event, events.Received) else ()
        started = time.thread_time()
        for frame in frames:
            unpack(link, frame)
        done, outgoing = self._handle(event, now), defaultdict(list)
        for effect in done:
            if isinstance(effect, effects.SendMessage):
                outgoing[effect.connection].append(effect.message)
        for messages in outgoing.values():
            self._pack(self._framer, messages)
        self.load.seconds += time.thread_time() - started
        return done


def life(nodes):
    """Yields the name of each stage, with the root's load in it."""
    cluster = Cluster(nodes, latency=0.001)
    meter, size = Meter(cluster.hosts[0].node), nodes * RANKS_PER_NODE

    def taken():
        load, meter.load = meter.load, Load()
        return load

    ranks = cluster.start_job([rank // RANKS_PER_NODE for rank in range(size)])
    yield "join", taken()

    calls = [
        each.create(*(ChannelSpec(peer, "", automatic=True) for peer in _peers(each.rank, size)))
        for each in ranks
    ]
    cluster.run()
    assert all(created.channel.state == "ready" for call in calls for created in call.result())
    yield "default channels", taken()

    victim = ranks.pop(size // 2 + 1)
    victim.host.detach(victim.process)
    cluster.run()
    assert all(each.process.gone[victim.rank].cause == "died" for each in ranks)
    yield "a death", taken()

    for each in ranks:
        each.leave()
    cluster.run(0.5 + nodes / 1000)
    assert not any(host.node.jobs.running for host in cluster.hosts)
    yield "all leave", taken()


def _peers(rank, size):
    """The next rank, and the parent in a binomial tree."""
    return sorted({(rank + 1) % size, rank & (rank - 1)} - {rank})
