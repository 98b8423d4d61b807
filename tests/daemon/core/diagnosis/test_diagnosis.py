from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranklink import errors
from ranklinkd.core.diagnosis.wait_graph import WaitGraph
from ranklinkd.core.records import events
from ranklinkd.core.records.activity import Activity, Operation, RankState, Wait
from ranklinkd.core.records.values import ChannelSpec, Viewer
from ranklinkd.core.work import ITEMS_PER_STEP, finish
from tests.tools.simulation import NODE_TIMEOUT, Cluster

TIMEOUT_CAUSES = {"not_calling", "frozen", "deadlock", "daemon_down", "link_down"}


def recv(*peers, **fields):
    return Wait("recv", peers, "tag 0", **fields)


def states(*ranks):
    """Each rank is a Wait, None for one that is not calling, or a state."""
    return {
        rank: RankState(rank, "n", 100 + rank, what)
        if isinstance(what, str)
        else RankState(rank, "n", 100 + rank, "running", Activity(waits=(what,) if what else ()))
        for rank, what in enumerate(ranks)
    }


@pytest.mark.parametrize(
    ("ranks", "cause", "culprits"),
    [
        ([recv(1), recv(2), None, None], "not_calling", [2]),
        ([recv(1), recv(2), "frozen"], "frozen", [2]),
        ([recv(1), recv(2), recv(0)], "deadlock", [1, 2, 0]),
        ([recv(1), recv(2), recv(1)], "deadlock", [1, 2]),
        ([recv(), recv(0), None], "not_calling", [2]),
        ([recv(), recv(0), recv(0)], "deadlock", [1, 0]),
        ([recv(1, 2), None, "link_down"], "link_down", [2]),
        ([recv(1), recv(2), "died"], "not_calling", [1]),
        ([Wait("put", (1,), one_sided=True), recv(2), "frozen"], "not_calling", [1]),
        ([recv(1, seconds=1), recv(0, lapsed=0.1)], "deadlock", [1, 0]),
        ([recv(1, seconds=1), recv(0, lapsed=1.5)], "not_calling", [1]),
    ],
)
def test_a_time_out_blames_the_end_of_its_chain(ranks, cause, culprits):
    error = finish(WaitGraph(states(*ranks), ranks[0].seconds).diagnose_call(0, ranks[0])).error
    assert (error.cause, error.ranks, error.pid) == (cause, culprits, 100 + culprits[0])


def test_a_collective_waits_for_every_rank_that_is_behind():
    barrier = Wait("barrier", (1,), collective=641)
    ranks = {
        rank: RankState(rank, "n", 1, "running", Activity(collectives=641, waits=(barrier,)))
        if rank in (0, 5)
        else RankState(rank, "n", 1, "running", Activity(collectives=640))
        for rank in range(8)
    }
    assert [c.rank for c in finish(WaitGraph(ranks).diagnose_job()).culprits] == [1, 2, 3, 4, 6, 7]


def blamed(ranks):
    return [(c.rank, c.cause) for c in finish(WaitGraph(ranks).diagnose_job()).culprits]


def inside(operation, *peers, **fields):
    return Wait(operation, peers, "group 'g'", seconds=9, stalled=9, **fields)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([recv(1, stalled=9), recv(0, stalled=9)], [(0, "deadlock"), (1, "deadlock")]),
        ([recv(1, seconds=9, stalled=0.01), recv(0, seconds=9, stalled=9)], []),
        ([recv(1, stalled=0.01), None], []),
        ([recv(1, stalled=0.01), "frozen"], [(1, "frozen")]),
        ([recv(1, stalled=9), Wait("send", (0,), "tag 0", stalled=9)], []),
        (
            [recv(1, stalled=9), Wait("send", (0,), "tag 1", stalled=9)],
            [(0, "deadlock"), (1, "deadlock")],
        ),
        ([inside("all_reduce", 1), inside("all_reduce", 0)], []),
        ([inside("all_reduce", 1), recv(0, stalled=9)], [(0, "deadlock"), (1, "deadlock")]),
    ],
)
def test_a_wait_counts_only_while_nothing_moves_and_a_call_is_missing(ranks, expected):
    assert blamed(states(*ranks)) == expected


def test_a_wait_over_a_silent_connection_is_link_down():
    ranks = states(recv(1, stalled=9), recv(0, stalled=9), None)
    ranks[1] = replace(ranks[1], activity=replace(ranks[1].activity, silent_peers=(0,)))
    assert blamed(ranks) == [(0, "link_down"), (1, "link_down")]
    error = finish(WaitGraph(ranks).diagnose_call(0, recv(1))).error
    assert (error.cause, error.ranks) == ("link_down", [1])


class CountedStates(dict):
    looks = 0

    def __getitem__(self, rank):
        self.looks += 1
        return super().__getitem__(rank)


@pytest.mark.parametrize(
    "wait", [recv(stalled=9), recv(stalled=0.01), Wait("barrier", collective=1, stalled=0.01)]
)
def test_the_cost_of_a_diagnosis_follows_the_number_of_ranks(wait):
    ranks = CountedStates(states(None, *[wait] * 999))
    finish(WaitGraph(ranks).diagnose_job())
    assert ranks.looks < 20 * len(ranks)


@pytest.mark.parametrize("is_call", [False, True])
@pytest.mark.parametrize(
    ("others", "cause", "count"),
    [
        ([recv((rank + 1) % 3000) for rank in range(1, 3000)], "deadlock", 3000),
        ([recv(rank + 1) for rank in range(1, 2999)] + [None], "not_calling", 1),
        ([recv(), *["frozen"] * 2998], "frozen", 2998),
    ],
    ids=["ring", "chain", "star"],
)
def test_a_large_job_is_diagnosed_in_short_steps(others, cause, count, is_call):
    ranks = CountedStates(states(recv(1), *others))
    graph = WaitGraph(ranks)
    steps = graph.diagnose_call(0, recv(1)) if is_call else graph.diagnose_job()

    def counted():
        while True:
            ranks.looks = 0
            try:
                yield next(steps)
            except StopIteration as stop:
                return stop.value
            finally:
                assert ranks.looks <= 2 * ITEMS_PER_STEP

    assert [each.cause for each in finish(counted()).culprits] == [cause] * count


waits = st.builds(
    Wait,
    st.just("recv"),
    st.lists(st.integers(0, 8), max_size=3).map(tuple),
    collective=st.integers(0, 2),
    one_sided=st.booleans(),
    stalled=st.sampled_from([None, 0.01, 9]),
)


@given(
    waits,
    st.lists(
        waits | st.none() | st.sampled_from(["frozen", "died", "left", "link_down"]), max_size=7
    ),
)
def test_any_graph_gets_a_diagnosis(own, others):
    ranks = states(own, *others)
    graph = WaitGraph(ranks)
    finding = finish(graph.diagnose_job())
    for rank, peer in zip(finding.cycle, (*finding.cycle[1:], *finding.cycle[:1]), strict=True):
        assert peer in graph.first_awaited(rank)
    assert {r for r, s in ranks.items() if s.state == "died"} <= {c.rank for c in finding.culprits}
    if error := finish(WaitGraph(ranks).diagnose_call(0, own)).error:
        assert error.cause in TIMEOUT_CAUSES
        assert set(error.ranks) <= ranks.keys()


def why(cluster, host, job="job"):
    call = host.call(events.Diagnose(Viewer(1000), "", job, None, False, 60))
    cluster.run(1.5)
    return call.result()


def test_silent_nodes_give_a_partial_answer_that_tells_a_daemon_from_a_link():
    cluster = Cluster(4)
    ranks = cluster.start_job([0, 1, 2, 3])
    ranks[1].process.is_stopped = True
    cluster.hosts[0].kill()
    cluster.partition([cluster.hosts[2]])
    diagnosis = why(cluster, cluster.hosts[3])
    assert diagnosis.silent_nodes == ("node0", "node2")
    assert [(c.rank, c.cause) for c in diagnosis.culprits] == [
        (2, "link_down"),
        (0, "daemon_down"),
        (1, "frozen"),
    ]


def test_a_wait_that_has_only_just_begun_is_asked_about_again():
    cluster = Cluster(1)
    asker, between, _ = cluster.start_job([0, 0, 0])
    between.process.activity = Activity(waits=(recv(2, stalled=0.05),))
    wait = recv(1, seconds=1)
    call = asker.host.call(events.Diagnose(Viewer(1000), asker.lease, "", wait, False, 60))
    cluster.run(0.1)
    between.process.activity = Activity(waits=(recv(2, stalled=0.35),))
    cluster.run(1)
    assert [(c.rank, c.cause) for c in call.result().culprits] == [(2, "not_calling")]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_diagnosis_can_be_cancelled_or_outlast_its_time_out(monkeypatch, is_cancelled):
    monkeypatch.setattr("ranklinkd.core.diagnosis.wait_graph.ITEMS_PER_STEP", 1)
    monkeypatch.setattr("ranklinkd.core.work.STEPS_PER_SLICE", 1)
    for slices in range(20, 80, 4):
        monkeypatch.setattr("ranklinkd.core.context.SLICE_PAUSE", 0.003)
        cluster = Cluster(2)
        asker, between, _ = cluster.start_job([0, 1, 1])
        between.process.activity = Activity(waits=(recv(2, stalled=0.05),))
        wait = recv(1, seconds=1)
        call = asker.host.call(events.Diagnose(Viewer(1000), asker.lease, "", wait, False, 60))
        cluster.run(slices * 0.003)
        # A second query would now get no answer, and begin after the call's time-out.
        cluster.hosts[1].kill()
        monkeypatch.setattr("ranklinkd.core.context.SLICE_PAUSE", 1.5)
        if is_cancelled:
            call.cancel()
        cluster.run(200)
        assert is_cancelled or [each.rank for each in call.result().culprits] == [1]


def test_a_dead_rank_s_page_is_kept_for_ten_minutes_and_for_its_own_user():
    cluster = Cluster(1)
    (rank,) = cluster.start_job([0])
    rank.process.activity = Activity(operations=7)
    rank.host.detach(rank.process)
    cluster.run(590)
    assert why(cluster, rank.host).ranks[0].activity.operations == 7
    stranger = rank.host.call(events.Diagnose(Viewer(2000), "", "job", None, False, 60))
    assert "there is none" in str(stranger.outcome)
    cluster.run(20)
    with pytest.raises(errors.InvalidArgument):
        why(cluster, rank.host)


@pytest.mark.parametrize("seed", range(10))
def test_a_node_is_lost_within_the_setting_and_only_if_its_host_is_silent(seed):
    cluster = Cluster(4, seed)
    ranks = cluster.start_job([0, 1, 2, 3])
    cluster.run(cluster.random.random())
    cluster.hosts[1].kill()
    cluster.partition([cluster.hosts[2]])
    cluster.run(NODE_TIMEOUT / 2)
    cluster.partition([])
    cluster.run(60)
    assert not any(rank.process.gone for rank in ranks)
    cluster.partition([cluster.hosts[2]])
    cluster.run(NODE_TIMEOUT)
    for survivor in (ranks[0], ranks[3]):
        assert {r: e.cause for r, e in survivor.process.gone.items()} == {2: "node_lost"}


def test_a_job_that_ended_on_an_error_still_names_its_culprit():
    cluster = Cluster(2)
    ranks = cluster.start_job([0, 1])
    ranks[0].leave(errors.Timeout("rank 1 is not calling", ranks=[1]))
    ranks[1].leave()
    cluster.run()
    (culprit,) = why(cluster, cluster.hosts[1]).culprits
    assert (culprit.rank, culprit.cause, culprit.detail) == (
        1,
        "not_calling",
        "rank 1 is not calling",
    )


def test_a_differing_request_is_shown_after_its_rank_has_moved_on():
    cluster = Cluster(2)
    ranks = cluster.start_job([0, 1])
    ranks[1].create(ChannelSpec(0, "weight"), timeout=1)
    ranks[1].process.activity = Activity(history=(Operation(2, "send", 0, 4, 8, "ok", 0),))
    call = ranks[0].create(ChannelSpec(1, "weights"), timeout=2)
    cluster.run(3)
    assert (call.outcome.cause, call.outcome.ranks) == ("not_calling", [1])
    for phrase in ("tag 'weights'", "another channel (tag 'weight',", "send with rank 0 and tag 4"):
        assert phrase in str(call.outcome)


def test_a_stranger_cannot_restore_another_user_s_rank():
    cluster = Cluster(1)
    ranks = cluster.start_job([0, 0])
    cluster.hosts[0].kill()
    cluster.hosts[0].start()
    ranks[0].restore().result()
    with pytest.raises(errors.PermissionDenied):
        ranks[1].restore(caller=cluster.hosts[0].attach(uid=2000).caller).result()
    with pytest.raises(errors.InvalidArgument, match="inconsistent"):
        ranks[1].restore(rank=9).result()
    assert ranks[1].restore().result() == 0
