"""Seeded storms of faults against the real core. A seed always gives the same storm."""

from functools import partial

import pytest

from ranklink.errors import Error
from ranklinkd.core import context, work
from ranklinkd.core.records import events
from ranklinkd.core.records.values import ChannelSpec, Region
from tests.tools.simulation import DISCONNECTED, NODE_TIMEOUT, Cluster, Rank, roce

SEEDS = 500
STEPS = 50
CALL_TIMEOUT = 3


class Storm:
    """Ranks that behave as the library does: they repeat a call that a restart has cut short."""

    def __init__(self, seed):
        self.cluster = cluster = Cluster(3 + seed % 14, seed, latency=[0.002, 0.05][seed % 2])
        self.random = random = cluster.random
        hosts = [*cluster.hosts, *random.choices(cluster.hosts[:3], k=3)]
        self.ranks = [Rank(host.attach(), rank, None) for rank, host in enumerate(hosts)]
        # Most of the traffic is between a few ranks, so that faults find something to hit.
        self.busy = [self.ranks[0], self.ranks[-1], *random.sample(self.ranks[1:-1], 3)]
        self.calls, self.ended, self.restores = [], set(), {}
        self.cut_at, self.time_cut = None, 0
        if seed % 3 == 0:
            self.fit_rdma()

    def fit_rdma(self):
        """Most nodes have a NIC, and most ranks can open it."""
        for host in self.cluster.hosts:
            if self.random.random() < 0.9:
                host.set_nics(roce("nic", host.address.host))
        self.random.choice(self.ranks).process.refuses.add("nic")

    def form(self):
        """Daemons restart while the job forms."""
        cluster = self.cluster
        for rank in self.ranks:
            cluster.at(cluster.delay(), partial(self.join, rank))
        for _ in range(self.random.randrange(3)):
            cluster.run(2 * cluster.delay())
            self.restart()
        for _ in range(100):
            cluster.run(0.2)
            if all(rank.joined for rank in self.ranks):
                break
        assert len({rank.joined and rank.joined.roster for rank in self.ranks}) == 1
        assert self.ranks[0].joined

    def join(self, rank):
        def joined(outcome):
            if outcome is DISCONNECTED:
                self.join(rank)
            else:
                assert not isinstance(outcome, Error), outcome
                rank.joined = outcome
                self.reconnect(rank)

        if rank.host.node is None:
            self.cluster.at(self.cluster.now + 0.05, partial(self.join, rank))
            return
        if not rank.host.is_attached(rank.process):
            rank.host.attach(process=rank.process)
        options = {"request_id": "id", "encrypt": self.asks_for_encryption(rank)}
        self.cluster.join(rank.process, rank.rank, len(self.ranks), then=joined, **options)

    def asks_for_encryption(self, rank):
        return False

    def restart(self):
        host = self.random.choice([self.cluster.hosts[0], *(rank.host for rank in self.busy)])
        if host.node:
            host.kill()
            gap = self.random.choice([0.001, 0.05, 0.5, 2])
            self.cluster.at(self.cluster.now + gap, partial(self.start, host))

    def start(self, host):
        host.start()
        for rank in self.ranks:
            if rank.host is host:
                self.cluster.at(
                    self.cluster.now + self.random.random() / 5, partial(self.reconnect, rank)
                )

    def reconnect(self, rank):
        is_due = rank.joined and rank.process.is_alive and rank.host.node
        if is_due and not rank.host.is_attached(rank.process):
            self.restores[rank] = rank.restore(then=partial(self.restored, rank))

    def restored(self, rank, outcome):
        assert not (isinstance(outcome, Error) and rank.process.is_alive), outcome

    def is_back(self, rank):
        restore = self.restores.get(rank)
        return rank.host.is_attached(rank.process) and (restore is None or restore.is_done)

    def is_restoring(self, rank):
        return rank.host.is_attached(rank.process) and not self.is_back(rank)

    def issue(self, rank, command, then=lambda outcome: None, cancel_after=None):
        def finished(outcome):
            if outcome is DISCONNECTED:
                self.issue(rank, command, then)
            else:
                then(outcome)

        cluster = self.cluster
        if not rank.process.is_alive:
            return
        if not self.is_back(rank):
            cluster.at(cluster.now + 0.1, partial(self.issue, rank, command, then))
            return
        self.calls.append(rank.host.call(command, finished))
        if cancel_after is not None:
            cluster.at(cluster.now + cancel_after, self.calls[-1].cancel)

    def create(self):
        random = self.random
        a, b = random.sample(self.busy if random.random() < 0.8 else self.ranks, 2)
        automatic = random.random() < 0.2
        tags = [""] if automatic else random.sample("abc", random.randint(1, 2))
        for rank, peer in [(a, b), (b, a)][: 1 if random.random() < 0.2 else 2]:
            specs = tuple(ChannelSpec(peer.rank, tag, automatic=automatic) for tag in tags)
            command = events.CreateChannels(rank.lease, specs, random.choice([0.05, CALL_TIMEOUT]))
            cancel_after = 3 * self.cluster.delay() if random.random() < 0.15 else None
            self.issue(rank, command, cancel_after=cancel_after)
            self.cluster.run(self.cluster.delay())

    def pick_channel(self):
        rank = self.random.choice(self.busy)
        return rank, self.random.choice([*rank.process.channels, None])

    def update(self):
        rank, channel = self.pick_channel()
        if channel and not self.is_restoring(rank):
            name = self.random.choice("xy")
            self.publish(
                rank,
                channel,
                name,
                self.random.choice([None, Region(name, 8, next(self.cluster.ids))]),
            )

    def publish(self, rank, channel, name, region):
        """During a gap it goes with the restore."""
        published = rank.published.setdefault(channel, {})
        published.pop(name, None)
        if region:
            published[name] = region
        if rank.host.is_attached(rank.process):
            add = (region,) if region else ()
            self.calls.append(rank.update(channel, add, (name,), timeout=CALL_TIMEOUT))

    def destroy(self):
        rank, channel = self.pick_channel()
        if channel:
            self.issue(rank, events.DestroyChannels(rank.lease, (channel,), CALL_TIMEOUT))

    def end_a_rank(self):
        rank = self.random.choice(self.ranks)
        if self.random.random() < 0.5 and self.is_back(rank):
            rank.leave()
        self.ended.add(rank.rank)
        rank.host.detach(rank.process)

    def cut(self):
        self.heal()
        self.cut_at = self.cluster.now
        hosts = [self.random.choice(self.busy).host, *self.random.sample(self.cluster.hosts, 2)]
        self.cluster.partition(hosts[: self.random.randint(1, 3)])

    def heal(self):
        if self.cut_at is not None:
            self.time_cut += self.cluster.now - self.cut_at
        self.cut_at = None
        self.cluster.partition([])

    def rage(self):
        weights = {
            self.create: 12,
            self.update: 8,
            self.destroy: 3,
            self.restart: 2,
            self.end_a_rank: 0.5,
            self.cut: 1,
            self.heal: 1.5,
            partial(self.cluster.run, 5): 0.5,
        }
        for action in self.random.choices(list(weights), list(weights.values()), k=STEPS):
            action()
            self.cluster.run(self.random.choice([0, 1, 3]) * self.cluster.delay())
        self.heal()
        self.cluster.run(3 * CALL_TIMEOUT + 2)

    def check_agreement(self):
        assert all(call.is_done for call in self.calls)
        assert not self.cluster.pipes
        living = [rank for rank in self.ranks if rank.rank not in self.ended]
        for rank in living:
            ends, process = rank.ends(), rank.process
            assert {end.id for end in ends} == process.channels.keys()
            assert not process.queues
            for end in ends:
                peer = self.ranks[end.peer]
                assert peer in living
                assert end.transport is peer.process.channels[end.id].transport
                assert process.remote[end.id] == peer.published.get(end.id, {})
            lost = {r for r, error in process.gone.items() if error.cause == "node_lost"}
            assert process.gone.keys() - lost <= self.ended, "a living rank was reported dead"
            if self.time_cut < NODE_TIMEOUT / 2:
                assert process.gone.keys() == self.ended

    def check_nothing_is_left(self):
        for rank in self.ranks:
            rank.host.detach(rank.process)
        self.cluster.run(1.5)
        for host in self.cluster.hosts:
            node = host.node
            assert not any((node.jobs.leases, node.jobs.by_session, node.joining.joiners))
            assert not any((host.calls, host.watches))
            assert all(listener.holders == 0 for listener in node.listeners.report())
            if self.time_cut < NODE_TIMEOUT / 2:
                assert not node.jobs.running
            peers = [connection.other.host for connection in host.connections.values()]
            assert len(peers) == len(set(peers)), "two links to one node"


@pytest.mark.parametrize("seed", range(SEEDS))
def test_storm(seed, monkeypatch):
    if seed % 5 < 2:
        # Any event can then fall between any two steps of a job's work.
        monkeypatch.setattr(work, "STEPS_PER_SLICE", 1)
        monkeypatch.setattr(context, "SLICE_PAUSE", 0.001)
    storm = Storm(seed)
    storm.form()
    storm.rage()
    storm.check_agreement()
    storm.check_nothing_is_left()


def test_a_seed_replays_exactly():
    def run():
        storm = Storm(7)
        storm.form()
        storm.rage()
        return storm.cluster.messages, [str(call.outcome) for call in storm.calls]

    assert run() == run()
