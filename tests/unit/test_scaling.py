"""What a job costs its root must not be its ranks times its nodes."""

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
