"""Seeded storms of faults against jobs that agree, shrink and recover, on the real core."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from random import Random

import pytest

from ranklink.errors import Error, PeerLost, StaleHandle, Timeout
from ranklinkd.core import context, work
from ranklinkd.core.records import events
from ranklinkd.core.records.values import ChannelSpec
from ranklinkd.core.records.votes import Proposal
from tests.tools.simulation import DISCONNECTED, NODE_TIMEOUT, Cluster, Rank

STEPS = 25
VOTE_TIMEOUT = 2


class Voter(Rank):
    """Votes round after round, as the library does, and keeps every decision that it gets."""

    def __init__(self, storm, process, rank):
        super().__init__(process, rank, None)
        self.storm = storm
        self.decisions, self.flags = {}, {}
        self.ending = self.restoring = None
        self.exclude, self.gives_up, self.is_voting = (), False, False

    @property
    def decision(self):
        return self.joined.roster.decision

    @property
    def is_in(self):
        return bool(self.joined) and self.process.is_alive and not self.ending

    def later(self, delay, action):
        self.storm.cluster.at(self.storm.cluster.now + delay, action)

    def join(self, root, request_id):
        def joined(outcome):
            if outcome is DISCONNECTED:
                self.later(0.05, partial(self.join, root, request_id))
            elif isinstance(outcome, Error):
                assert isinstance(outcome, Timeout | StaleHandle), outcome
                self.end(outcome)
            else:
                self.joined = outcome
                self.adopt(outcome.roster)
                self.step()

        if not self.process.is_alive:
            return
        if not self.host.node:
            joined(DISCONNECTED)
            return
        if not self.host.is_attached(self.process):
            self.host.attach(process=self.process)
        self.storm.cluster.join(
            self.process,
            self.rank,
            self.storm.size,
            timeout=5,
            then=joined,
            request_id=request_id,
            replace=True,
            root=() if root is self.host else (root.address,),
        )

    def end(self, error):
        self.ending = error
        self.host.detach(self.process)

    def step(self):
        if not self.is_in:
            return
        if self.process.is_stopped or not self.host.node:
            self.later(0.2, self.step)
        elif not self.host.is_attached(self.process):
            self.restore(then=self.restored)
        elif self.storm.last_round and self.decision.round >= self.storm.last_round:
            self.later(0.5, self.step)
        else:
            self.vote()

    def restored(self, outcome):
        if isinstance(outcome, Error) and self.is_in:
            assert isinstance(outcome, StaleHandle), outcome
            self.end(outcome)
        self.step()

    def vote(self):
        decision, storm = self.decision, self.storm
        proposal = Proposal.SHRINK if self.gives_up else storm.proposal_after(decision)
        flag = self.flags.setdefault(decision.round + 1, storm.random.random() < 0.9)
        exclude = self.exclude if proposal is Proposal.SHRINK else ()
        stamp = self.lease, decision.round, decision.id
        self.host.call(events.CastVote(*stamp, proposal, VOTE_TIMEOUT, flag, exclude), self.voted)

    def voted(self, outcome):
        if not self.is_in:
            return
        if isinstance(outcome, Timeout):
            self.gives_up = True
            self.exclude = tuple(outcome.ranks) if outcome.cause == "frozen" else ()
            self.storm.named.update(self.exclude)
        elif isinstance(outcome, Error):
            assert isinstance(outcome, StaleHandle | PeerLost), outcome
            self.end(outcome)
        elif outcome is not DISCONNECTED:
            self.adopt(outcome.roster or replace(self.joined.roster, decision=outcome.decision))
            for rank, fault in outcome.departures:
                self.process.gone.setdefault(rank, fault)
        self.later(self.storm.random.choice([0, 0, 0.3, 1]), self.step)

    def adopt(self, roster):
        decision, process = roster.decision, self.process
        out = {*decision.absent, *decision.excluded, *decision.replaced}
        assert self.rank not in {*decision.absent, *decision.excluded}
        if self.decisions:
            assert decision.round == self.decision.round + 1
            # Fencing: by now the rank has closed its channels to those that are out.
            assert not {channel.peer for channel in process.channels.values()} & out
        self.joined = replace(self.joined, roster=roster)
        self.decisions[decision.round] = decision
        self.exclude, self.gives_up = (), False
        process.tickets = {n: member.replacement_ticket for n, member in enumerate(roster.members)}
        for rank in decision.replaced:
            process.gone.pop(rank, None)


class Storm:
    def __init__(self, seed):
        self.cluster = cluster = Cluster(2 + seed % 5, seed, latency=[0.002, 0.05][seed % 2])
        self.random = random = cluster.random
        self.seed, self.last_round, self.named, self.is_split = seed, 0, set(), False
        self.may_split = seed % 3 > 0
        spare = seed % 5 > 1
        placement = [*range(len(cluster.hosts) - spare), *random.choices(range(2), k=2)]
        random.shuffle(placement)
        self.size, self.voters = len(placement), []
        for rank in cluster.start_job(placement):
            self.voters.append(voter := Voter(self, rank.process, rank.rank))
            voter.joined = rank.joined
            voter.adopt(rank.joined.roster)
        self.connect(self.voters)
        for voter in self.voters:
            voter.step()

    def connect(self, voters):
        pairs = [(a, b) for a in voters for b in voters if a is not b]
        calls = [a.create(ChannelSpec(b.rank, "t")) for a, b in pairs]
        self.cluster.run(2)
        assert all(call.result() for call in calls)

    def proposal_after(self, decision):
        if decision.replaced:
            return Proposal.RESUME
        if self.last_round:
            return Proposal.SHRINK
        choices = [Proposal.AGREE, Proposal.SHRINK, Proposal.RECOVER, Proposal.RECOVER]
        return Random(f"{self.seed} {decision.round}").choice(choices)

    def living(self):
        return [voter for voter in self.voters if voter.is_in]

    def kill_a_rank(self):
        if len(living := self.living()) > 2:
            victim = self.random.choice([min(living, key=lambda v: v.rank), *living])
            victim.host.detach(victim.process)

    def freeze_a_rank(self):
        for voter in self.random.sample(self.voters, 1):
            voter.process.is_stopped = True
            voter.later(
                self.random.choice([1, 8]), partial(setattr, voter.process, "is_stopped", False)
            )

    def start_replacements(self):
        taken = {voter.rank for voter in self.voters if voter.process.is_alive}
        for rank in sorted(set(range(self.size)) - taken):
            if (host := self.random.choice(self.cluster.hosts)).node:
                root = self.random.choice([self.cluster.hosts[0], *self.cluster.hosts])
                self.voters.append(voter := Voter(self, host.attach(), rank))
                voter.join(root, f"id{len(self.voters)}")

    def restart(self, gaps=(0.001, 0.05, 0.5, 2)):
        if (host := self.random.choice(self.cluster.hosts)).node:
            host.kill()
            self.cluster.at(self.cluster.now + self.random.choice(gaps), host.start)
            return host
        return None

    def lose_a_node(self):
        self.is_split = True
        host = self.restart(gaps=[3, 2 * NODE_TIMEOUT])
        for voter in self.voters:
            if voter.host is host:
                host.detach(voter.process)

    def cut(self):
        self.is_split = True
        hosts = self.cluster.hosts
        self.cluster.partition(self.random.sample(hosts, self.random.randint(1, len(hosts) - 1)))

    def rage(self):
        weights = {
            self.kill_a_rank: 2,
            self.freeze_a_rank: 1,
            self.start_replacements: 4,
            self.restart: 3,
            partial(self.cluster.run, 1): 2,
        }
        if self.may_split:
            weights |= {
                self.lose_a_node: 0.3,
                self.cut: 1,
                partial(self.cluster.partition, []): 1.5,
                partial(self.cluster.run, 1.5 * NODE_TIMEOUT): 0.7,
            }
        for action in self.random.choices(list(weights), list(weights.values()), k=STEPS):
            action()
            self.cluster.run(self.random.choice([0, 1, 3, 10]) * self.cluster.delay())
        self.cluster.partition([])

    def settle(self):
        """With no more faults, the survivors must get through a few more rounds."""
        self.last_round = 3 + max(max(voter.decisions, default=0) for voter in self.voters)
        for _ in range(30):
            self.cluster.run(2)
            is_up = all(host.node for host in self.cluster.hosts)
            waiting = [voter for voter in self.voters if voter.process.is_alive]
            if is_up and all(v.joined and v.decision.round >= self.last_round for v in waiting):
                self.cluster.run(10)
                return
        pytest.fail(f"stuck: {[(v.rank, v.host.name, v.decision) for v in self.living()]}")

    def check_agreement(self):
        survivors = self.living()
        assert len({voter.joined.roster for voter in survivors}) <= 1
        assert len({voter.rank for voter in survivors}) == len(survivors)
        decided = {}
        for voter in survivors:
            for number, decision in voter.decisions.items():
                assert decided.setdefault(number, decision) == decision
                if decision.flag and number in voter.flags:
                    assert voter.flags[number]
        if not self.is_split:
            assert survivors
            for voter in self.voters:
                assert not (voter.joined and voter.ending) or voter.rank in self.named, voter.ending

    def check_one_side_goes_on(self):
        """A decision that reached only ranks which were then lost may differ, but leads nowhere."""
        built_on = defaultdict(set)
        for voter in self.voters:
            for number, decision in voter.decisions.items():
                if number + 1 in voter.decisions:
                    built_on[number].add(decision.id)
        assert all(len(ids) == 1 for ids in built_on.values())

    def check_nothing_is_left(self):
        for voter in self.voters:
            voter.host.detach(voter.process)
        self.cluster.run(200)
        assert not self.cluster.pipes
        for host in self.cluster.hosts:
            node = host.node
            assert not any((node.jobs.leases, node.jobs.by_session, node.joining.joiners))
            assert not any((host.calls, host.watches, node.jobs.running))


def weather(seed, monkeypatch):
    if seed % 7 < 2:
        # Any event can then fall between any two steps of a job's work.
        monkeypatch.setattr(work, "STEPS_PER_SLICE", 1)
        monkeypatch.setattr(context, "SLICE_PAUSE", 0.001)
    storm = Storm(seed)
    storm.rage()
    storm.settle()
    storm.check_agreement()
    storm.check_one_side_goes_on()
    storm.connect(storm.living())
    storm.check_nothing_is_left()


@pytest.mark.parametrize("seed", range(150))
def test_storm(seed, monkeypatch):
    weather(seed, monkeypatch)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(150, 3000))
def test_more_storms(seed, monkeypatch):
    weather(seed, monkeypatch)
