import pytest

from ranklink import errors
from ranklinkd.core import views
from ranklinkd.core.records import events
from ranklinkd.core.records.values import ChannelSpec, Region, Viewer
from ranklinkd.core.work import finish
from tests.tools.simulation import Cluster


@pytest.fixture
def cluster():
    return Cluster(3)


def join(cluster, host, rank, size, uid=1000, **options):
    return cluster.join(cluster.hosts[host].attach(uid), rank, size, **options)


def test_the_root_tells_each_node_once(cluster):
    ranks = cluster.start_job([0] * 8 + [1] * 8 + [2] * 8)
    # One Enrol for each remote rank, and one Formed for each remote node.
    assert cluster.messages == 16 + 2
    assert len({rank.lease for rank in ranks}) == 24


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"uid": 1}, {"uid": 2}),
        ({"secret": "a"}, {"secret": "b"}),
        ({"secret": "a"}, {}),
        ({"job": "a"}, {"job": "b"}),
    ],
)
def test_strangers_never_meet(cluster, first, second):
    calls = [join(cluster, 0, 0, 2, **first), join(cluster, 1, 1, 2, **second)]
    cluster.run()
    assert not any(call.is_done for call in calls)
    calls += [join(cluster, 1, 1, 2, **first), join(cluster, 0, 0, 2, **second)]
    cluster.run()
    a, b, c, d = (call.result().roster.generation for call in calls)
    assert a == c != b == d


def test_a_secret_joins_different_users_and_callers_with_no_token(cluster):
    with pytest.raises(errors.PermissionDenied, match="needs a secret"):
        cluster.join(None, 0, 2, host=cluster.hosts[0]).result()
    calls = [
        cluster.join(None, 0, 2, host=cluster.hosts[0], secret="s"),
        join(cluster, 1, 1, 2, uid=7, secret="s"),
    ]
    cluster.run()
    assert [call.result().lease_ttl for call in calls] == [60, 0]


def test_a_new_generation_forms_beside_an_old_one_and_nothing_pairs_across(cluster):
    old, new = cluster.start_job([0, 1]), cluster.start_job([0, 1])
    calls = [old[0].create(ChannelSpec(1, "a")), new[1].create(ChannelSpec(0, "a"))]
    cluster.run()
    assert not any(call.is_done for call in calls)


def test_a_second_process_with_the_same_rank_waits_and_is_refused(cluster):
    join(cluster, 1, 1, 3)
    cluster.run()
    rival = join(cluster, 2, 1, 3)
    cluster.run(1)
    assert not rival.is_done
    cluster.run(2)
    with pytest.raises(
        errors.InvalidArgument, match=r"rank 1 .* is taken by pid \d+ on node node1"
    ):
        rival.result()


def test_a_second_process_takes_over_when_the_first_dies(cluster):
    first = cluster.hosts[1].attach()
    cluster.join(first, 1, 2)
    cluster.run()
    heir = join(cluster, 2, 1, 2)
    cluster.run()
    cluster.hosts[1].detach(first)
    cluster.run()
    join(cluster, 0, 0, 2)
    cluster.run()
    assert heir.result().roster.site_of(1).node == "node2"


@pytest.mark.parametrize("fate", ["dead", "alive", "cancelled", "hasty"])
def test_a_second_process_goes_on_waiting_when_the_job_forms_with_the_first(cluster, fate):
    first = cluster.hosts[1].attach()
    cluster.join(first, 1, 2)
    cluster.run()
    second = join(cluster, 2, 1, 2, timeout=1.2 if fate == "hasty" else 60)
    cluster.run()
    join(cluster, 0, 0, 2)
    cluster.run()
    if fate == "cancelled":
        second.cancel()
        cluster.run(0.1)
    if fate in ("dead", "cancelled"):
        cluster.hosts[1].detach(first)
    again = join(cluster, 0, 0, 2)
    cluster.run(2)
    assert again.is_done == (fate == "dead")
    if fate == "dead":
        assert second.result().roster == again.result().roster
    elif fate != "cancelled":
        with pytest.raises(errors.InvalidArgument, match=r"is taken by pid \d+ on node node1"):
            second.result()


def test_a_time_out_names_who_never_came_and_can_be_retried(cluster):
    hasty, patient = join(cluster, 1, 1, 4, timeout=1), join(cluster, 0, 0, 4, timeout=3)
    join(cluster, 2, 3, 4)
    cluster.run(4)
    for call in (hasty, patient):
        assert (call.outcome.cause, call.outcome.ranks) == ("never_joined", [2])
    retries = [join(cluster, 0, rank, 4) for rank in range(3)]
    cluster.run()
    assert all(call.result().lease for call in retries)


@pytest.mark.parametrize(
    ("size", "table", "phrase"),
    [(3, "aa", "world_size .* has 2 .* has 3"), (2, "bb", "rank table")],
)
def test_ranks_that_disagree_all_get_a_mismatch(cluster, size, table, phrase):
    calls = [join(cluster, 0, 0, 2, table="aa"), join(cluster, 1, 1, size, table=table)]
    cluster.run()
    for call in calls:
        with pytest.raises(errors.Mismatch, match=phrase):
            call.result()


def test_a_lease_that_is_not_renewed_ends(cluster):
    host = cluster.hosts[1]
    bare = cluster.join(None, 1, 2, host=host, secret="s", lease_ttl=5)
    watcher = cluster.hosts[0].attach()
    cluster.join(watcher, 0, 2, secret="s")
    for _ in range(3):
        cluster.run(4)
        assert host.call(events.Renew(bare.result().lease)).result() == 5
    assert not watcher.gone
    cluster.run(6)
    assert "did not renew" in str(watcher.gone[1])
    with pytest.raises(errors.StaleHandle):
        host.call(events.Renew(bare.result().lease)).result()


def test_a_death_reaches_nodes_that_have_no_link_to_it_after_the_root_s_ranks_have_left(cluster):
    ranks = cluster.start_job([0, 1, 2])
    ranks[0].leave()
    cluster.hosts[2].detach(ranks[2].process)
    cluster.run()
    assert {r: e.cause for r, e in ranks[1].process.gone.items()} == {0: "left", 2: "died"}
    ranks[1].leave()
    cluster.run()
    assert not any(host.node.jobs.running for host in cluster.hosts)


def test_viewers_see_their_own_jobs_and_only_a_lease_sees_tokens(cluster):
    ranks, node = cluster.start_job([0, 0]), cluster.hosts[0].node
    for rank in ranks:
        rank.create(ChannelSpec(1 - rank.rank, "a", memory=(Region("r", 8, 42),)))
    cluster.run()

    def tokens(viewer, own=None):
        ends = map(finish, views.channels(node, viewer, own, ""))
        return [end.remote_regions[0].token for end in ends]

    stranger = Viewer(uid=2000)
    assert tokens(stranger) == []
    assert finish(views.status(node, stranger)).jobs == ()
    assert finish(views.status(node, stranger)).totals.channel_ends == 2
    assert tokens(Viewer(uid=1000)) == tokens(Viewer(0, sees_all=True)) == [0, 0]
    assert tokens(Viewer(), node.jobs.lease(ranks[0].lease)) == [42]
