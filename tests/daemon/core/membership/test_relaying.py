"""The roster goes down a tree, and reaches every node whatever becomes of the relays."""

from collections import Counter

import pytest

from ranklinkd.core.membership import relaying
from ranklinkd.core.records.effects import SendMessage
from ranklinkd.core.records.messages import Formed
from tests.tools.simulation import Cluster

NODES = 15
# With two branches, node1 relays to nodes 2 to 7, and node2 to nodes 3 and 4.
RELAYS = 1, 2


@pytest.fixture(autouse=True)
def _narrow_tree(monkeypatch):
    monkeypatch.setattr(relaying, "FAN_OUT", 2)


class Job:
    """One rank a node. All but the root's have enrolled."""

    def __init__(self, seed=0, old=()):
        self.cluster = cluster = Cluster(NODES, seed)
        self.hosts, self.sent = cluster.hosts, Counter()
        self.on_roster = lambda sender, receiver, formed: None
        for number, host in enumerate(self.hosts):
            host.relays = number not in old
            self._watch(number, host)
        self.processes = [host.attach() for host in self.hosts]
        self.joins = {r: cluster.join(self.processes[r], r, NODES) for r in range(1, NODES)}
        cluster.run()

    def _watch(self, number, host):
        def carry_out(effect, original=host._carry_out):
            if isinstance(effect, SendMessage) and isinstance(effect.message, Formed):
                self.sent[number] += 1
                receiver = host.connections[effect.connection].other.host
                self.on_roster(number, self.hosts.index(receiver), effect.message)
            original(effect)

        host._carry_out = carry_out

    def form(self, seconds=0.5):
        self.joins[0] = self.cluster.join(self.processes[0], 0, NODES)
        self.cluster.run(seconds)

    def check_joined(self, but=()):
        rosters = {join.result().roster for rank, join in self.joins.items() if rank not in but}
        assert len(rosters) == 1
        assert not any(host.node._relaying._branches for host in self.hosts if host.node)


def test_each_node_gets_the_roster_once_and_sends_it_only_a_few_times():
    job = Job()
    job.form()
    job.check_joined()
    assert (job.sent.total(), max(job.sent.values())) == (NODES - 1, 2)


def test_the_first_release_gets_it_from_the_root_with_nothing_to_relay():
    job, got = Job(old=RELAYS), {}
    job.on_roster = lambda sender, receiver, formed: got.update({receiver: (sender, formed.branch)})
    job.form()
    job.check_joined()
    assert [got[each] for each in RELAYS] == [(0, 0), (0, 0)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("relay", RELAYS)
@pytest.mark.parametrize("fault", ["dead", "restarted", "downgraded", "cut off"])
@pytest.mark.parametrize("delay", [0, 0.012], ids=["at once", "while it relays"])
def test_a_relay_that_fails_strands_no_node_below_it(fault, relay, delay, seed):
    job = Job(seed)
    host = job.hosts[relay]

    def fail():
        if fault == "cut off":
            job.cluster.partition([host])
            return
        host.kill()
        host.relays = fault != "downgraded"
        if fault != "dead":
            host.start()

    def on_roster(sender, *_):
        if sender == relay - 1:
            job.on_roster = lambda *_: None
            job.cluster.at(job.cluster.now + delay, fail)

    job.on_roster = on_roster
    job.form(6 if fault == "cut off" else 0.5)
    job.check_joined(but=[relay])
    assert max(job.sent.values()) <= 6


def test_nodes_that_reach_only_the_root_get_it_from_the_root():
    job = Job()
    job.cluster.reaches = lambda *ends: job.hosts[0] in ends
    job.form(6)
    job.check_joined()


@pytest.mark.parametrize("seed", range(3))
def test_a_death_that_overtakes_the_roster_is_not_missed(seed):
    job = Job(seed)
    job.form(0)
    job.hosts[0].detach(job.processes[0])
    job.cluster.run()
    assert all(process.gone[0].cause == "died" for process in job.processes[1:])
