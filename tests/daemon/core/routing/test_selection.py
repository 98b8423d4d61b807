from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranklink.errors import InvalidArgument, Unavailable
from ranklink.rules import Registry
from ranklinkd.core.records.values import Endpoint, Engine, Interface
from ranklinkd.core.routing.selection import select
from ranklinkd.core.routing.table_links import RankAddresses, RankLayout
from ranklinkd.edges.api.topology_service import layout_of
from ranklinkd.topology import read_table
from tests.tools import clusters
from tests.tools.clusters import level, nic
from tests.tools.documents import edit, sample

NARROW, WIDE, HOST = ("a", "0/0"), ("b", "1/0", "1/1"), ("a", "d2h")


def layout(document):
    return layout_of(read_table(edit(document, {})))


def flat(*ranks):
    """Each rank is on its own server, and lists its NICs: a plane, then ports."""

    def levels(rank, nics):
        listed = [nic(f"198.18.{n}.{rank}", *k[1:], plane=k[0]) for n, k in enumerate(nics)]
        return [level(0, f"s{rank}"), level(1, "hall", *listed)]

    return layout(clusters.table(*(levels(*each) for each in enumerate(ranks))))


def choose(ranks, rank=0, peer=1, engine=Engine.CPU, **options):
    return select(ranks, "create_channel", rank, peer, engine, **options)


def rails(chosen):
    return [(link.layer, link.die, link.bandwidth) for link in chosen.links]


def placed(*ends):
    return RankLayout(len(ends), ends.__getitem__, lambda: range(len(ends)))


def host(address, subnet="", speed=1):
    return Interface(Endpoint(address, 1, bandwidth=speed), network=subnet)


def test_the_smallest_priority_that_matches_wins():
    rules = Registry()
    rules.rule(2, "send", "recv")(lambda size: ("ring", "always"))

    @rules.rule(1, "send")
    def _small(size):
        return ("mesh", "small") if size < 8 else None

    assert rules.decide("send", 1) == ("mesh", "small", "small")
    assert rules.decide("send", 9).answer == rules.decide("recv", 1).answer == "ring"
    assert rules.decide("scan", 1) is None
    with pytest.raises(ValueError, match="both have priority 2 for recv"):
        rules.rule(2, "recv")(_small)


def test_one_node_shares_memory_unless_told_otherwise():
    ranks = layout(clusters.cluster(2))
    chosen = choose(ranks)
    assert (chosen.transport, chosen.rule, chosen.links) == ("shm", "same_node", ())
    assert rails(choose(ranks, may_share_memory=False)) == [(2, 0, 1)]


@pytest.mark.parametrize("engine", Engine)
def test_the_outermost_layer_that_the_engine_drives_wins(engine):
    on_host = engine in (Engine.CPU, Engine.CPU_TS, Engine.CUDA)
    chosen = choose(layout(clusters.cluster(16)), 0, 8, engine)
    assert rails(chosen) == ([(2, 0, 1)] if on_host else [(1, 1, 4), (1, 0, 2)])
    assert not chosen.downgrade


def test_bus_engines_cannot_drive_a_device_nic():
    ranks = layout(sample("super_pods"))
    assert choose(ranks, 0, 2, Engine.AICPU).links[0].remote.endpoint.address == "198.51.100.3"
    chosen = choose(ranks, 0, 2, Engine.AIV)
    assert chosen.links[0].remote.endpoint.address == "192.0.2.2"
    assert "the aiv engine cannot drive 198.51.100.1" in chosen.downgrade


def test_two_dies_are_used_with_the_wider_first():
    chosen = choose(flat(*[[NARROW, WIDE]] * 3))
    assert (chosen.rule, rails(chosen)) == ("two_dies", [(1, 1, 2), (1, 0, 1)])


@pytest.mark.parametrize("odd", range(2, 6))
def test_any_peer_with_one_die_limits_a_rank_to_its_wider_one(odd):
    ranks = [[NARROW, WIDE]] * 6
    ranks[odd] = [NARROW, ("elsewhere", *WIDE[1:])]
    chosen = choose(flat(*ranks))
    assert (chosen.rule, rails(chosen)) == ("widest_die", [(1, 1, 2)])


@pytest.mark.parametrize("order", [1, -1])
def test_the_dies_of_both_ends_count(order):
    pair = [[NARROW, ("b", "0/1", "0/2")], [NARROW, WIDE]][::order]
    assert [k.bandwidth for k in choose(flat(*pair)).links] == [2, 1]
    third = [NARROW, ("elsewhere", "1/0")]
    assert [k.bandwidth for k in choose(flat(*pair, third)).links] == [2]


@pytest.mark.parametrize("ends", [(HOST, HOST), (HOST, NARROW), (NARROW, HOST), (NARROW, NARROW)])
def test_hosts_and_devices_link_in_any_mix(ends):
    (link,) = choose(flat(*([end] for end in ends))).links
    found = [end.endpoint.location for end in (link.local, link.remote)]
    assert found == ["host" if end == HOST else "device" for end in ends]


@pytest.mark.parametrize("other", [("b", "d2h"), ("a", "0/0", "0/1")], ids=["plane", "ports"])
def test_no_link_names_both_ranks(other):
    with pytest.raises(Unavailable, match="ranks 0 and 2 have no link") as caught:
        choose(flat([HOST], [HOST], [other]), 2, 0)
    assert set(caught.value.ranks) == {0, 2}


def test_an_absent_address_is_left_out_visibly():
    table = flat([NARROW, WIDE], [NARROW, WIDE])

    def lacking(count):
        ends = [replace(table.addresses_of(n), hosts=(host(f"192.0.2.{n}"),)) for n in range(2)]
        own = ends[1].interfaces
        own = tuple(each._replace(is_absent=n < count) for n, each in enumerate(own))
        return choose(placed(ends[0], replace(ends[1], interfaces=own)))

    assert rails(lacking(1)) == [(1, 1, 2)]
    assert "198.18.0.1 is not on its node" in lacking(1).downgrade
    assert [k.remote.endpoint.address for k in lacking(2).links] == ["192.0.2.1"]
    assert lacking(2).downgrade.startswith("falls back to the host address")


def test_with_no_table_nics_pair_by_subnet_and_weigh_by_speed():
    bridge = host("172.17.0.1", "bridge")
    mine = host("192.0.2.1", "x", 10), bridge, host("198.18.0.1", "y", 100), host("::1", "z")
    theirs = host("192.0.2.2", "x", 10), host("198.18.0.2", "y", 25), bridge
    chosen = choose(placed(RankAddresses("a", (), mine), RankAddresses("b", (), theirs)))
    found = [(k.remote.endpoint.address, k.bandwidth) for k in chosen.links]
    assert found == [("192.0.2.2", 10), ("198.18.0.2", 25)]


def test_nodes_need_a_common_address_family():
    ranks = placed(
        RankAddresses("a", (), (host("192.0.2.1"),)), RankAddresses("b", (), (host("2001:db8::1"),))
    )
    with pytest.raises(Unavailable, match="no address family in common"):
        choose(ranks)


@pytest.mark.parametrize(
    ("operation", "rank", "peer"), [("send", 0, 0), ("send", 0, 2), ("recv", -1, 0), ("fly", 0, 1)]
)
def test_bad_questions_are_refused(operation, rank, peer):
    with pytest.raises(InvalidArgument):
        select(flat([HOST], [HOST]), operation, rank, peer, Engine.CPU)


NICS = st.builds(
    lambda plane, ports: (plane, *ports),
    st.sampled_from("aaab"),
    st.sampled_from([["0/0"], ["1/0"], ["d2h"], ["0/1", "0/2"], ["1/1", "1/2"]]),
)


@given(
    st.lists(st.lists(NICS, min_size=3, max_size=3), min_size=2, max_size=5),
    st.sampled_from([Engine.CPU, Engine.AICPU]),
)
def test_both_ends_agree_and_a_sample_stands_for_every_peer(ranks, engine):
    sampled = flat(*ranks)
    whole = RankLayout(sampled.size, sampled.addresses_of, lambda: range(sampled.size))
    try:
        forth = choose(sampled, 0, 1, engine)
    except Unavailable:
        with pytest.raises(Unavailable):
            choose(whole, 1, 0, engine)
        return
    back = choose(whole, 1, 0, engine)
    assert [k.reversed() for k in back.links] == list(forth.links)
    assert (back.rule, back.reason) == (forth.rule, forth.reason)
    assert not any(link.obstacle for link in forth.links)
