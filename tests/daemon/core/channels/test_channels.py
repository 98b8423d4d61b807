import pytest

from ranklink import errors
from ranklinkd.core.records import events
from ranklinkd.core.records.values import Address, ChannelSpec, Endpoint, Region
from tests.tools.simulation import Cluster


@pytest.fixture
def cluster():
    return Cluster(3)


@pytest.fixture
def ranks(cluster):
    return cluster.start_job([0, 1, 2, 2])


def connect(cluster, ranks, a, b, tag="a", **options):
    calls = [ranks[x].create(ChannelSpec(y, tag, **options)) for x, y in ((a, b), (b, a))]
    cluster.run()
    first, second = (call.result()[0].channel for call in calls)
    assert first.id == second.id
    return first.id


def held(rank):
    return {(end.tag, end.reuse_index): end.id for end in rank.ends()}


def test_destroying_index_0_leaves_index_1_alone(cluster, ranks):
    zero, one = (connect(cluster, ranks, 0, 1, reuse_index=index) for index in (0, 1))
    ranks[1].destroy(zero)
    cluster.run()
    assert held(ranks[0]) == held(ranks[1]) == {("a", 1): one}


def test_index_5_can_come_first(cluster, ranks):
    five = connect(cluster, ranks, 0, 1, reuse_index=5)
    assert held(ranks[0]) == held(ranks[1]) == {("a", 5): five}


def test_tag_a_with_index_1_never_meets_tag_a_1(cluster, ranks):
    calls = [
        ranks[0].create(ChannelSpec(1, "a", 1), timeout=1),
        ranks[1].create(ChannelSpec(0, "a_1"), timeout=1),
    ]
    cluster.run(2)
    for call in calls:
        assert (type(call.outcome), call.outcome.cause) == (errors.Timeout, "deadlock")
        assert "tag 'a', engine cpu, reuse_index 1" in str(call.outcome)
        assert "tag 'a_1', engine cpu, reuse_index 0" in str(call.outcome)


def test_reuse_neither_repeats_nor_skips_a_region(cluster, ranks):
    x, y, z = (Region(name, 8, 1) for name in "xyz")
    channel = connect(cluster, ranks, 0, 1, memory=(x,))
    ranks[0].create(ChannelSpec(1, "a", memory=(y, x, z)))
    cluster.run()
    assert list(ranks[1].process.remote[channel].values()) == [x, y, z]


def test_a_failed_batch_undoes_what_it_made_and_leaves_what_it_reused(cluster, ranks):
    kept = connect(cluster, ranks, 0, 1, "kept")
    ranks[2].create(ChannelSpec(0, "made"))
    call = ranks[0].create(
        ChannelSpec(1, "kept", memory=(Region("x", 8),)),
        ChannelSpec(2, "made"),
        ChannelSpec(3, "unanswered"),
        timeout=1,
    )
    cluster.run(2)
    assert (call.outcome.cause, call.outcome.ranks) == ("not_calling", [3])
    assert held(ranks[0]) == {("kept", 0): kept}
    assert ranks[1].process.remote[kept] == {}
    assert held(ranks[2]) == {}


@pytest.mark.parametrize("asker", [0, 1])
def test_a_cancelled_request_never_pairs_and_its_retry_does(cluster, ranks, asker):
    mine, theirs = ChannelSpec(1 - asker, "a"), ChannelSpec(asker, "a")
    cancelled = ranks[asker].create(mine)
    cluster.run()
    cancelled.cancel()
    late = ranks[1 - asker].create(theirs)
    cluster.run()
    assert not late.is_done
    retry = ranks[asker].create(mine)
    cluster.run()
    assert retry.result()[0].channel.id == late.result()[0].channel.id


def test_a_batch_may_name_a_channel_twice(cluster, ranks):
    call = ranks[0].create(ChannelSpec(1, "a"), ChannelSpec(1, "a"))
    ranks[1].create(ChannelSpec(0, "a"))
    cluster.run()
    assert [created.reused for created in call.result()] == [False, True]


@pytest.mark.parametrize("asker", [0, 1])
def test_an_automatic_channel_needs_one_asker_and_is_not_the_tag_default(cluster, ranks, asker):
    call = ranks[asker].create(ChannelSpec(1 - asker, "", automatic=True))
    named = connect(cluster, ranks, 0, 1, "default")
    assert ranks[1 - asker].process.channels.keys() == {named, call.result()[0].channel.id}
    assert len(ranks[1 - asker].process.channels) == 2


def test_requested_transports(cluster, ranks):
    calls = [
        ranks[2].create(ChannelSpec(3, "a", transport="shm")),
        ranks[3].create(ChannelSpec(2, "a", transport="tcp")),
        ranks[2].create(ChannelSpec(3, "b")),
        ranks[3].create(ChannelSpec(2, "b", transport="tcp")),
    ]
    cluster.run()
    for call in calls[:2]:
        with pytest.raises(errors.Mismatch, match="rank 2 asks for shm and rank 3 for tcp"):
            call.result()
    assert calls[2].result()[0].channel.transport == "tcp"
    with pytest.raises(errors.InvalidArgument, match="'tcp', which channel 'b_2_3' already has"):
        ranks[2].create(ChannelSpec(3, "b", transport="shm")).result()
    with pytest.raises(errors.Unavailable, match="shm needs both ranks on one node"):
        ranks[0].create(ChannelSpec(3, "b", transport="shm")).result()


@pytest.mark.parametrize(
    ("spec", "phrase"),
    [
        (ChannelSpec(0, "a"), "other than the caller's own"),
        (ChannelSpec(4, "a"), "peer is 4; expected a rank from 0 to 3"),
        (ChannelSpec(1, ""), "1 to 191 bytes"),
        (ChannelSpec(1, "é" * 96), "not 192"),
        (ChannelSpec(1, "a", automatic=True), "only peer and transport"),
        (ChannelSpec(1, "a", memory=(Region("", 1),)), "a region's name"),
        (ChannelSpec(1, "a", memory=(Region("x", 1), Region("x", 2))), "each name to mean one"),
        (ChannelSpec(1, "a", remote=Endpoint("10.9.9.9", 0)), "one of rank 1's endpoints"),
        (ChannelSpec(1, "a", local=Endpoint("10.0.0.1", 22)), "port_range of 16600-16699"),
    ],
)
def test_one_bad_spec_refuses_the_whole_batch(ranks, spec, phrase):
    with pytest.raises(errors.InvalidArgument, match=phrase):
        ranks[0].create(ChannelSpec(2, "good"), spec).result()
    assert ranks[0].ends() == []


def on_port(ranks, port):
    server = Endpoint("10.0.0.1", port)
    return [
        ranks[0].create(ChannelSpec(1, "a", local=server)),
        ranks[1].create(ChannelSpec(0, "a", remote=server)),
    ]


def test_jobs_share_a_listener_until_the_last_lets_go(cluster):
    host, extra = cluster.hosts[0], Address("10.0.0.1", 16650)
    first, second = cluster.start_job([0, 1], "first"), cluster.start_job([0, 1], "second")
    calls = on_port(first, extra.port) + on_port(second, extra.port)
    listen = host.call(events.Listen(second[0].lease, Endpoint(*extra), release=False))
    cluster.run()
    assert listen.result().holders == 3
    first[1].destroy(calls[0].result()[0].channel.id)
    second[1].leave()
    cluster.run()
    assert host.listeners == {host.address, extra}
    second[0].leave()
    assert host.listeners == {host.address}


def test_a_listener_that_cannot_open_fails_both_ends(cluster, ranks):
    cluster.hosts[0].taken_ports.add(16650)
    calls = on_port(ranks, 16650)
    cluster.run()
    for call in calls:
        with pytest.raises(errors.Unavailable, match=r"rank 0 .* cannot listen on 10.0.0.1:16650"):
            call.result()


@pytest.mark.parametrize("seed", range(40))
def test_crossed_dials_leave_one_link(seed):
    cluster = Cluster(3, seed)
    ranks = cluster.start_job([0, 1, 2])
    assert len(cluster.hosts[1].connections) == 1, "links open only on demand"
    connect(cluster, ranks, 1, 2)
    to_2 = [c for c in cluster.hosts[1].connections.values() if c.other.host is cluster.hosts[2]]
    assert len(to_2) == 1
    assert to_2[0].other in cluster.hosts[2].connections.values()
    assert not cluster.pipes


@pytest.mark.parametrize("seed", range(40))
def test_a_channel_reaches_its_client_even_if_the_server_leaves_at_once(seed):
    cluster = Cluster(3, seed)
    ranks = cluster.start_job([0, 1, 2])
    served, awaited = ranks[1].create(ChannelSpec(2, "a")), ranks[2].create(ChannelSpec(1, "a"))
    while not served.is_done:
        cluster.run(0.0001)
    ranks[1].leave()
    cluster.run()
    assert awaited.result()[0].channel.id == served.result()[0].channel.id
