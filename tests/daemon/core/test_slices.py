"""Long work goes in slices, between which the daemon serves others."""

import pytest

from ranklinkd.core.context import SLICE_PAUSE
from ranklinkd.core.records import events, messages
from ranklinkd.core.records.values import ChannelSpec, Region
from ranklinkd.core.work import STEPS_PER_SLICE
from tests.tools.inside import raises
from tests.tools.simulation import Cluster


def connect(cluster, a, b, count):
    calls = [
        each.create(*(ChannelSpec(1 - each.rank, "t", n) for n in range(count))) for each in (a, b)
    ]
    cluster.run(2)
    return [created.channel.id for created in calls[0].result()]


@pytest.mark.parametrize("placement", [[0, 0], [0, 1]])
def test_a_rank_s_channels_close_in_slices_while_another_job_is_served(placement):
    cluster = Cluster(2)
    a, b = cluster.start_job(placement)
    other, _ = cluster.start_job(placement, job="other")
    connect(cluster, a, b, 1000)
    lease = a.host.node.jobs.lease(a.lease)
    a.host.detach(a.process)
    assert lease.channel_count >= 1000 - STEPS_PER_SLICE
    assert other.destroy("none").is_done
    cluster.run(SLICE_PAUSE)
    assert lease.channel_count
    cluster.run()
    assert (lease.channel_count, b.ends(), b.process.gone[0].cause) == (0, [], "died")


def test_two_jobs_long_work_takes_turns():
    cluster = Cluster(1)
    ranks = [cluster.start_job([0, 0], job=name)[0] for name in "ab"]
    long, short = (
        rank.destroy(*"x" * count) for rank, count in zip(ranks, (9000, 300), strict=True)
    )
    while not short.is_done:
        cluster.run(SLICE_PAUSE)
    assert not long.is_done


def test_a_large_update_crosses_the_link_in_small_messages_and_as_one_version(monkeypatch):
    cluster = Cluster(2)
    a, b = cluster.start_job([0, 1])
    (channel,) = connect(cluster, a, b, 1)
    sizes, transmit = [], cluster.transmit

    def count(sender, event, queue):
        sizes.extend(len(m.add) for m in event.messages if isinstance(m, messages.Publish))
        transmit(sender, event, queue)

    monkeypatch.setattr(cluster, "transmit", count)
    update = a.update(channel, [Region(str(n), 1) for n in range(5000)])
    cluster.run()
    assert (update.result(), b.ends()[0].remote_version) == ([1], 1)
    assert sum(sizes) == len(b.process.remote[channel]) == 5000
    assert max(sizes) <= 64


def test_calls_that_wait_cannot_together_pass_the_limit_on_regions(monkeypatch):
    monkeypatch.setattr("ranklinkd.core.limits.REGIONS_PER_END", 10)
    cluster = Cluster(2)
    a, b = cluster.start_job([0, 1])
    memories = [tuple(Region(f"{n}{name}", 1) for n in range(4)) for name in "abc"]
    calls = [a.create(ChannelSpec(1, "t", memory=memory)) for memory in memories]
    b.create(ChannelSpec(0, "t"))
    cluster.run()
    with raises(ValueError, "at most 10 at one end"):
        calls[2].result()
    assert len(b.ends()[0].remote_regions) == 8
    # What a batch removes makes room for what it adds later.
    (end,) = a.ends()
    names = tuple(region.name for region in memories[0])
    swap = events.MemoryUpdate(end.id, remove=names), events.MemoryUpdate(end.id, add=memories[2])
    call = a.host.call(events.UpdateMemory(a.lease, swap, 60))
    cluster.run()
    assert len(call.result()) == 2
