"""Seeded storms in an encrypted job: links break and daemons restart while channels pair."""

from collections import defaultdict

import pytest

from ranklinkd.core.records import events
from ranklinkd.core.records.values import ChannelSpec
from tests.daemon.core.test_simulation import CALL_TIMEOUT, Storm

SEEDS = 30
STEPS = 12


class KeyStorm(Storm):
    def asks_for_encryption(self, rank):
        return rank is self.ranks[-2]

    def reset_links(self, host):
        for connection in list(host.connections.values()):
            self.cluster.reset(connection)

    def pair_amid_a_fault(self, tag):
        cluster, random = self.cluster, self.random
        a, b = random.sample(self.busy, 2)
        fault = random.choice(
            [self.restart, lambda: self.reset_links(a.host), lambda: self.reset_links(b.host)]
        )
        cluster.at(cluster.now + 4 * cluster.delay(), fault)
        self.pair(a, b, tag)
        cluster.run(random.choice([0, 0.5]))
        return a, b, tag

    def pair(self, a, b, tag):
        for rank, peer in ((a, b), (b, a)):
            specs = (ChannelSpec(peer.rank, tag),)
            self.issue(rank, events.CreateChannels(rank.lease, specs, CALL_TIMEOUT))
            self.cluster.run(2 * self.cluster.delay())


@pytest.mark.parametrize("seed", range(SEEDS))
def test_both_ends_get_one_fresh_key(seed):
    storm = KeyStorm(seed)
    storm.form()
    pairs = [storm.pair_amid_a_fault(str(step)) for step in range(STEPS)]
    storm.cluster.run(3 * CALL_TIMEOUT)
    # As the library does, if a restart has left only one rank with its end.
    for pair in pairs:
        storm.pair(*pair)
    storm.cluster.run(1)
    storm.check_agreement()

    holders, channel_of = defaultdict(list), {}
    for rank in storm.ranks:
        for channel_id, key in rank.process.keys.items():
            holders[channel_id].append(key)
            assert not key or channel_of.setdefault(key, channel_id) == channel_id
        assert not any(end.secret for end in rank.host.node.jobs.lease(rank.lease).ends())
    assert all(len(set(keys)) == 1 and len(keys) <= 2 for keys in holders.values())

    ends = [(rank, end) for rank in storm.ranks for end in rank.ends()]
    assert len(ends) == 2 * STEPS
    for rank, end in ends:
        is_remote = storm.ranks[end.peer].host is not rank.host
        expected = ("tcp", True, 32) if is_remote else ("shm", False, 0)
        assert (end.transport, end.encrypted, len(rank.process.keys[end.id])) == expected
