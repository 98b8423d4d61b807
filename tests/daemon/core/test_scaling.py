"""What large jobs and large batches cost a daemon."""

from ranklinkd.core.context import SLICE_PAUSE
from ranklinkd.core.records.values import ChannelSpec
from tests.tools.root_load import life
from tests.tools.simulation import Cluster


def test_the_roots_messages_grow_no_faster_than_the_job():
    for (stage, small), (_, large) in zip(life(8), life(32), strict=True):
        # The root sends itself none, so the other nodes are what counts.
        assert 0 < large.messages / 31 <= 1.1 * small.messages / 7, stage


def test_nodes_with_no_channel_to_a_rank_hear_of_its_death_at_once_and_of_its_leaving_soon():
    cluster = Cluster(20, latency=0.001)
    *others, leaving, dying = cluster.start_job(range(20))
    leaving.leave()
    dying.host.detach(dying.process)
    cluster.run(0.003)
    assert all(each.process.gone[dying.rank].cause == "died" for each in others)
    cluster.run(0.02)
    assert all(each.process.gone[leaving.rank].cause == "left" for each in others)


def test_a_large_batch_opens_in_slices_even_if_the_call_that_began_it_is_cancelled():
    cluster = Cluster(2)
    server, client = cluster.start_job([0, 1])

    def create(rank):
        return rank.create(*(ChannelSpec(1 - rank.rank, "t", n) for n in range(100)))

    first, second = create(client), create(client)
    lease = client.host.node.jobs.lease(client.lease)
    while not any(end.is_announced for end in lease.ends()):
        cluster.run(SLICE_PAUSE)
    assert sum(end.is_announced for end in lease.ends()) < 100
    first.cancel()
    other = create(server)
    cluster.run()
    ids = [[created.channel.id for created in call.result()] for call in (second, other)]
    assert ids[0] == ids[1]
    assert len(set(ids[0])) == 100
