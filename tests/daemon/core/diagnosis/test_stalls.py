"""Stalls and failed jobs, on a virtual clock."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranklink.errors import Timeout
from ranklinkd.core.records import events, messages
from ranklinkd.core.records.activity import Activity, Wait
from ranklinkd.core.records.values import ChannelSpec
from ranklinkd.core.records.votes import Proposal
from tests.tools.simulation import Cluster

AFTER = 0.5


def start(placement=(0, 1, 2, 2), **options):
    cluster = Cluster(max(placement) + 1, stall_after=AFTER, **options)
    return cluster, cluster.start_job(placement)


def act(rank, *waits, is_moving=False):
    """From now on the rank makes these calls, or computes. Its page ages with the clock."""
    cluster, since = rank.host.cluster, rank.host.cluster.now

    def page():
        age = cluster.now - since
        idle = 0.0 if is_moving else age
        shown = (Wait(name, (peer,), seconds=age, stalled=idle) for name, peer in waits)
        return Activity(waits=tuple(shown), quiet=idle)

    rank.process.page = page


def story(host):
    return [
        (event.kind, *((c.rank, c.cause) for c in event.culprits))
        for event in host.announced
        if event.kind in ("stalled", "resumed")
    ]


def logged(cluster, event):
    return [line.fields for host in cluster.hosts for line in host.logged if line.event == event]


def record_messages(cluster):
    sent, transmit = [], cluster.transmit

    def record(sender, event, queue=None):
        sent.extend(m for m in getattr(event, "messages", ()) if m != messages.Ping())
        transmit(sender, event, queue)

    cluster.transmit = record
    return sent


def hang_on(ranks, culprit):
    for rank in ranks:
        act(rank, *[("recv", culprit)] * (rank.rank != culprit))


def go_on(ranks):
    for rank in ranks:
        rank.process.is_stopped = False
        act(rank, is_moving=True)


@settings(max_examples=30)
@given(st.integers(), st.sampled_from(["frozen", "not_calling", "deadlock"]), st.floats(0, 1))
def test_a_hang_is_reported_once_on_each_node_within_a_second(seed, cause, phase):
    cluster, ranks = start(seed=seed)
    culprits = [(1, cause), (3, cause)] if cause == "deadlock" else [(3, cause)]
    for times in (1, 2):
        go_on(ranks)
        cluster.run(phase)
        hang_on(ranks, 3)
        ranks[3].process.is_stopped = cause == "frozen"
        if cause == "deadlock":
            act(ranks[3], ("recv", 1))
        cluster.run(0.99 * AFTER)
        assert len(logged(cluster, "job stalled")) == times - 1
        cluster.run(AFTER)
        assert all(story(host)[-1] == ("stalled", *culprits) for host in cluster.hosts)
        sent = record_messages(cluster)
        cluster.run(5)
        assert not any(isinstance(message, messages.Inspect) for message in sent)
        go_on(ranks)
        cluster.run(AFTER)
        for host in cluster.hosts:
            assert story(host) == [("stalled", *culprits), ("resumed",)] * times
        assert len(logged(cluster, "job stalled")) == len(logged(cluster, "job resumed")) == times


@pytest.mark.parametrize("waits", [(), [("recv", 0)]], ids=["computing", "transferring"])
def test_a_healthy_job_costs_no_message(waits):
    cluster, ranks = start()
    sent = record_messages(cluster)
    for rank in ranks:
        act(rank, *waits, is_moving=bool(waits))
    cluster.run(30)
    assert (sent, story(cluster.hosts[0])) == ([], [])


def test_waiting_for_ranks_that_are_busy_with_each_other_is_no_stall():
    cluster, ranks = start()
    hang_on(ranks, 0)
    act(ranks[0], is_moving=True)
    act(ranks[1], is_moving=True)
    cluster.run(30)
    assert story(cluster.hosts[0]) == []
    hang_on(ranks[:2], 0)
    cluster.run(2 * AFTER)
    assert story(cluster.hosts[0]) == [("stalled", (0, "not_calling"))]


def test_a_job_that_is_suspended_whole_is_no_stall():
    cluster, ranks = start()
    hang_on(ranks, 3)
    for rank in ranks:
        rank.process.is_stopped = True
    cluster.run(5)
    assert story(cluster.hosts[0]) == []


def test_creates_that_wait_for_each_other_are_a_deadlock():
    cluster, ranks = start((0, 1))
    ranks[0].create(ChannelSpec(1, "a"))
    ranks[1].create(ChannelSpec(0, "b"))
    cluster.run(2 * AFTER)
    assert story(cluster.hosts[1]) == [("stalled", (0, "deadlock"), (1, "deadlock"))]


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_job_that_ends_has_resumed_only_if_it_ends_well(has_failed):
    cluster, ranks = start()
    hang_on(ranks, 0)
    cluster.run(2 * AFTER)
    for rank in reversed(ranks):
        rank.leave(Timeout("late", cause="not_calling", ranks=[0]) if has_failed else None)
    cluster.run(5)
    for host in cluster.hosts:
        assert story(host) == [("stalled", (0, "not_calling")), *[("resumed",)] * (not has_failed)]
    blamed = [[c["rank"] for c in line["culprits"]] for line in logged(cluster, "job failed")]
    assert blamed == [[0]] * has_failed


@pytest.mark.parametrize("seed", range(5))
def test_another_node_reports_while_the_root_is_down(seed):
    cluster, ranks = start(seed=seed)
    cluster.hosts[0].kill()
    hang_on(ranks, 3)
    ranks[3].process.is_stopped = True
    cluster.run(10)
    go_on(ranks)
    cluster.run(2)
    for host in cluster.hosts[1:]:
        assert story(host) == [("stalled", (0, "daemon_down"), (3, "frozen")), ("resumed",)]


def test_a_stall_that_ends_while_a_daemon_is_down_is_still_ended():
    cluster, ranks = start((0, 1))
    hang_on(ranks, 0)
    cluster.run(2 * AFTER)
    cluster.hosts[1].kill()
    go_on(ranks)
    cluster.run(1)
    cluster.hosts[1].start()
    ranks[1].restore()
    cluster.run(2)
    assert story(cluster.hosts[0]) == [("stalled", (0, "not_calling")), ("resumed",)]


def test_a_shrunk_job_is_watched_and_its_lost_rank_is_not_blamed():
    cluster, (lost, *ranks) = start()
    lost.host.detach(lost.process)
    cluster.run(0.2)
    for rank in ranks:
        rank.host.call(events.CastVote(rank.lease, 0, "", Proposal.SHRINK, 60))
    cluster.run(5)
    hang_on(ranks, 2)
    cluster.run(2 * AFTER)
    assert story(cluster.hosts[1]) == [("stalled", (2, "not_calling"))]
    assert logged(cluster, "job failed") == []


def test_a_failed_job_is_logged_once_though_its_ranks_end_far_apart():
    cluster, ranks = start()
    for rank in reversed(ranks):
        rank.host.detach(rank.process)
        cluster.run(5)
    (line,) = logged(cluster, "job failed")
    assert [(c["rank"], c["cause"]) for c in line["culprits"]] == [(3, "died")]


def test_a_job_that_loses_its_root_s_node_is_logged_by_a_survivor():
    cluster, _ = start()
    cluster.partition(cluster.hosts[:1])
    cluster.run(20)
    lines = [it.fields for h in cluster.hosts[1:] for it in h.logged if it.event == "job failed"]
    assert [[c["cause"] for c in line["culprits"]] for line in lines] == [["node_lost"]]
