"""A server is killed and started again, and its peer joins anew whenever it hears of that."""

from random import Random

import pytest

from ranklink.errors import Error
from ranklinkd.core.records import events
from tests.tools.simulation import Cluster


class Peer:
    """Rank 0. It is never killed."""

    def __init__(self, cluster, host):
        self.cluster, self.host = cluster, host
        self.join()

    def join(self):
        self.process = self.host.attach()
        self.call = self.cluster.join(self.process, 0, 2, timeout=20)

    def watch(self, until):
        if self.process.gone:
            self.host.call(events.Leave(self.call.result().lease, None))
            self.join()
        if self.cluster.now < until:
            self.cluster.at(self.cluster.now + 0.01, lambda: self.watch(until))


def break_a_link(cluster, random):
    host = random.choice(cluster.hosts)
    for connection in list(host.connections.values())[:1]:
        cluster.transmit(connection, events.LinkDown(connection.other.number))
        cluster.transmit(connection.other, events.LinkDown(connection.number))


def replace_servers(seed):
    random, cluster = Random(seed), Cluster(3, seed)
    peers, calls = [], []

    def start_peer():
        peers.append(Peer(cluster, random.choice(cluster.hosts)))
        peers[0].watch(until=2)

    cluster.at(random.uniform(0, 0.1), start_peer)
    for deaths_left in reversed(range(random.randint(2, 4))):
        server = random.choice(cluster.hosts).attach()
        calls.append(cluster.join(server, 1, 2, timeout=20))
        if random.random() < 0.3:
            cluster.at(cluster.now + random.uniform(0, 0.05), lambda: break_a_link(cluster, random))
        cluster.run(random.uniform(0, 0.06))
        if deaths_left:
            # The kernel frees a killed process's memory before it reports the death.
            noticed = cluster.now + random.choice([0, random.uniform(0, 0.2)])
            cluster.at(noticed, lambda server=server: server.host.detach(server))
            cluster.run(random.uniform(0, 0.02))
    cluster.run(25)
    return peers[0].call.outcome, calls[-1].outcome


@pytest.mark.parametrize("block", range(2))
def test_the_last_server_always_meets_its_peer(block, repeats):
    count = repeats(100, 5000)
    for seed in range(block * count, (block + 1) * count):
        outcomes = replace_servers(seed)
        assert not any(isinstance(each, Error) for each in outcomes), (seed, outcomes)
        assert len({each.roster.generation for each in outcomes}) == 1, seed
