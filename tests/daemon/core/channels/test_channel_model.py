"""Create, reuse, update, destroy and leave, against a model that is a dictionary."""

from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ranklink.errors import PeerLost, StaleHandle
from ranklinkd.core.records import events
from ranklinkd.core.records.values import ChannelSpec, Engine, Region
from tests.tools.simulation import Cluster

# Ranks 0 and 1 share a node, so both local and linked pairs are covered.
PLACEMENT = [0, 0, 1, 2]

pairs = st.permutations(range(len(PLACEMENT))).map(lambda ranks: ranks[:2])
# "a" with index 1, and "a_1", are what naming by string confuses; so are "a" and "a_0_1".
tags = st.sampled_from(["a", "a_1", "a_0_1"])
indexes = st.sampled_from([0, 1, 5])
engines = st.sampled_from([Engine.CPU, Engine.AIV])
names = st.sampled_from("xyz")
regions = st.lists(
    st.builds(Region, names, st.just(8), st.integers(1, 2)), max_size=3, unique_by=lambda r: r.name
).map(tuple)


@dataclass
class Expected:
    id: str
    published: dict = field(default_factory=dict)
    versions: dict = field(default_factory=dict)

    def change(self, rank, add, remove=()):
        before = self.published.get(rank, {})
        after = {n: r for n, r in before.items() if n not in remove} | {r.name: r for r in add}
        self.published[rank] = after
        self.versions[rank] = self.versions.get(rank, 0) + (after != before)


class Channels(RuleBasedStateMachine):
    @initialize(seed=st.integers(0, 1000))
    def start(self, seed):
        self.cluster = Cluster(3, seed)
        self.ranks = self.cluster.start_job(PLACEMENT)
        self.model = {}
        self.left = set()
        self.dead_ids = []

    def finish(self, call):
        self.cluster.run(0.2)
        return call.result()

    def pick(self, data):
        """A channel, and one of its two ranks."""
        key = data.draw(st.sampled_from(sorted(self.model)))
        return key, self.model[key], self.ranks[data.draw(st.sampled_from(key[:2]))]

    def forget(self, is_gone):
        for key in [key for key in self.model if is_gone(key)]:
            self.dead_ids.append(self.model.pop(key).id)

    @rule(pair=pairs, tag=tags, index=indexes, engine=engines, memory=st.tuples(regions, regions))
    def create(self, pair, tag, index, engine, memory):
        key = (*sorted(pair), engine, tag, index)
        first, second = (
            (self.ranks[rank], ChannelSpec(peer, tag, index, engine, regions))
            for rank, peer, regions in zip(pair, reversed(pair), memory, strict=True)
        )
        if self.left & set(pair):
            with pytest.raises(StaleHandle if pair[0] in self.left else PeerLost):
                self.finish(first[0].create(first[1]))
            return
        calls = [first[0].create(first[1])]
        self.cluster.run(0.2)
        assert calls[0].is_done == (key in self.model)
        calls.append(second[0].create(second[1]))
        created = [self.finish(call)[0] for call in calls]
        assert [each.reused for each in created] == [key in self.model] * 2
        if key not in self.model:
            assert created[0].channel.id not in self.dead_ids
        expected = self.model.setdefault(key, Expected(created[0].channel.id))
        assert [each.channel.id for each in created] == [expected.id] * 2
        for rank, added in zip(pair, memory, strict=True):
            expected.change(rank, added)

    @precondition(lambda self: self.model)
    @rule(data=st.data(), memory=regions)
    def reuse_at_one_end(self, data, memory):
        (lower, higher, engine, tag, index), expected, rank = self.pick(data)
        spec = ChannelSpec(lower + higher - rank.rank, tag, index, engine, memory)
        (created,) = self.finish(rank.create(spec))
        assert (created.reused, created.channel.id) == (True, expected.id)
        expected.change(rank.rank, memory)

    @precondition(lambda self: self.model)
    @rule(data=st.data(), add=regions, remove=st.lists(names, max_size=2))
    def update(self, data, add, remove):
        _, expected, rank = self.pick(data)
        expected.change(rank.rank, add, remove)
        assert self.finish(rank.update(expected.id, add, remove)) == [expected.versions[rank.rank]]

    @precondition(lambda self: self.model)
    @rule(data=st.data(), both=st.booleans())
    def destroy(self, data, both):
        key, expected, rank = self.pick(data)
        if both:
            self.ranks[sum(key[:2]) - rank.rank].destroy(expected.id)
        self.finish(rank.destroy(expected.id))
        self.forget(key.__eq__)

    @precondition(lambda self: self.dead_ids and 0 not in self.left)
    @rule(data=st.data())
    def use_what_is_gone(self, data):
        dead = data.draw(st.sampled_from(self.dead_ids))
        self.finish(self.ranks[0].destroy(dead))
        with pytest.raises(StaleHandle):
            self.finish(self.ranks[0].update(dead))

    @precondition(lambda self: self.model)
    @rule(data=st.data())
    def close_pair(self, data):
        key, _, rank = self.pick(data)
        peer = sum(key[:2]) - rank.rank
        self.finish(rank.host.call(events.CloseEndpointPair(rank.lease, peer, None, None, 60)))
        self.forget(lambda other: other[:2] == key[:2])

    @precondition(lambda self: len(self.model) > 3)
    @rule(rank=st.sampled_from(range(len(PLACEMENT))))
    def leave(self, rank):
        self.finish(self.ranks[rank].leave())
        self.left.add(rank)
        self.forget(lambda key: rank in key[:2])

    @invariant()
    def every_end_matches_the_model(self):
        for rank in self.ranks:
            if rank.rank in self.left:
                assert not rank.process.channels
                continue
            mine = {c.id: (key, c) for key, c in self.model.items() if rank.rank in key[:2]}
            assert {end.id for end in rank.ends()} == rank.process.channels.keys() == mine.keys()
            assert rank.process.gone.keys() == self.left
            for end in rank.ends():
                self.check_end(rank, end, *mine[end.id])
        assert not self.cluster.pipes

    def check_end(self, rank, end, key, expected):
        lower, higher, engine, tag, index = key
        assert (end.engine, end.tag, end.reuse_index, end.state) == (engine, tag, index, "ready")
        assert end.name == f"{tag}_{lower}_{higher}" + (f"_{index}" if index else "")
        assert end.role == ("server" if end.rank == lower else "client")
        assert end.transport == ("shm" if PLACEMENT[lower] == PLACEMENT[higher] else "tcp")
        for owner, listed, version in (
            (end.rank, end.local_regions, end.local_version),
            (end.peer, end.remote_regions, end.remote_version),
        ):
            assert sorted(listed, key=repr) == sorted(expected.published[owner].values(), key=repr)
            assert version == expected.versions[owner]
        assert rank.process.remote[end.id] == expected.published[end.peer]


TestChannels = Channels.TestCase
TestChannels.settings = settings(max_examples=80, stateful_step_count=40)
