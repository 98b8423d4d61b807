"""Which RDMA ports the core pairs when ranks have wishes, or no subnet joins the ports."""

from dataclasses import replace

import pytest

from ranklinkd.core.records.values import AddressFilter, Gid, RdmaOptions
from tests.daemon.core.transports.test_rdma import (
    Pair,
    address,
    devices,
    infiniband,
    rails,
    tabled,
)
from tests.tools.simulation import roce


def both(**options):
    return RdmaOptions(**options), RdmaOptions(**options)


def three_rails(**options):
    return Pair(rails(0, 1, 2, 3), rails(1, 1, 2, 3), **options)


def routed(node, *numbers):
    return [roce(f"roce{n}", f"10.{100 + n}.{node}.1") for n in numbers]


def ends(channel):
    return [(p.local.address, p.remote.address, p.is_guess) for p in channel.paths[:-1]]


@pytest.mark.parametrize("from_nccl", [False, True])
@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("roce", "roce1 roce2 roce3"),
        ("=roce3,roce1:1", "roce1 roce3"),
        ("roce1:2,roce2", "roce2"),
        ("^=roce2", "roce1 roce3"),
    ],
)
def test_a_list_includes_or_excludes_devices_and_ports(listed, expected, from_nccl):
    channel = three_rails(rdma=both(devices=listed, devices_from_nccl=from_nccl)).connect()
    assert (devices(channel), channel.note) == (expected, "")


def test_our_list_that_matches_nothing_is_named():
    pair = three_rails(rdma=(RdmaOptions(), RdmaOptions(devices="mlx5")))
    pair.assert_downgraded("rank 1's RANKLINK_RDMA_DEVICES leaves out 10.0.1.2 on roce1")


def test_nccls_list_never_fails_a_channel():
    channel = three_rails(rdma=both(devices="mlx5", devices_from_nccl=True)).connect()
    assert devices(channel) == "roce1 roce2 roce3"
    assert "rank 0's NCCL_IB_HCA is ignored" in channel.note
    pair = three_rails(rdma=both(devices="^roce", devices_from_nccl=True))
    assert pair.connect().transport == "tcp"
    assert "NCCL's variables are ignored" in pair.connect(tag="asked", transport="rdma").note


@pytest.mark.parametrize("from_nccl", [False, True])
def test_a_gid_index_picks_one_of_a_ports_addresses(from_nccl):
    def nic(node):
        hosts = address(1, node), address(2, node)
        gids = tuple(Gid(3 + 2 * n, "roce_v2", "::", host) for n, host in enumerate(hosts))
        return [replace(roce("roce", hosts[0]), gids=gids, addresses=hosts)]

    pair = Pair(nic(0), nic(1), rdma=both(gid_index=5, gid_index_from_nccl=from_nccl))
    assert ends(pair.connect()) == [("10.0.2.1", "10.0.2.2", False)]
    pair = Pair(nic(0), nic(1), rdma=both(gid_index=0, gid_index_from_nccl=from_nccl))
    if from_nccl:
        assert "NCCL_IB_GID_INDEX is ignored" in pair.connect(transport="rdma").note
    else:
        pair.assert_downgraded("RANKLINK_RDMA_GID_INDEX leaves out")


def test_the_nearest_of_the_fastest_rails_leads():
    rdma = RdmaOptions(nearest=("roce2", "roce3")), RdmaOptions(nearest=("roce3",))
    assert devices(three_rails(rdma=rdma).connect()) == "roce3 roce2 roce1"
    slow = roce("roce3", address(3, 1), speed=25_000)
    channel = Pair(rails(0, 1, 2, 3), [*rails(1, 1, 2), slow], rdma=rdma).connect()
    assert devices(channel) == "roce2 roce1 roce3"


def test_routed_ports_pair_by_name_as_guesses():
    channel = Pair(routed(0, 0, 1), routed(1, 1, 0), rdma=both()).connect()
    assert ends(channel) == [("10.100.0.1", "10.100.1.1", True), ("10.101.0.1", "10.101.1.1", True)]
    assert (channel.paths[-1].local.address, channel.note) == (address(0, 0), "")


@pytest.mark.parametrize(
    ("theirs", "options"),
    [
        (routed(1, 0), {"rdma": (RdmaOptions(), None)}),
        ([roce("roce0", "fd00::1")], {"rdma": both()}),
        (routed(0, 0), {"rdma": both()}),
        (routed(1, 0), {"rdma": both(), "placements": [tabled(n, 1, []) for n in (0, 1)]}),
    ],
    ids=["first-release", "other-family", "same-address", "rank-table"],
)
def test_some_pairs_of_ports_are_never_guessed(theirs, options):
    assert Pair(routed(0, 0), theirs, **options).connect().transport == "tcp"


def test_infiniband_subnets_of_one_prefix_are_told_apart_by_their_managers():
    def planes(node, *managers):
        return [replace(infiniband(n, node), manager_lid=lid) for n, lid in enumerate(managers)]

    channel = Pair(planes(0, 1, 9), planes(1, 9, 1), rdma=both()).connect()
    assert ends(channel) == [("fe80::1:0", "fe80::2:1", True), ("fe80::1:1", "fe80::2:0", True)]


def test_infiniband_ports_with_a_prefix_of_their_own_need_no_check():
    mine = [infiniband(0, 0, "fec0"), infiniband(1, 0, "fec1")]
    theirs = [infiniband(0, 1, "fec1"), infiniband(1, 1, "fec0")]
    channel = Pair(mine, theirs, rdma=both()).connect()
    assert ends(channel) == [("fec0::1:0", "fec0::2:1", False), ("fec1::1:1", "fec1::2:0", False)]


@pytest.mark.parametrize(
    ("asked", "socket", "expected"),
    [
        (AddressFilter(nccl_interfaces="=eth3"), 3, "roce3 roce1 roce2"),
        (AddressFilter(nccl_interfaces="^eth0,eth1"), 2, "roce2 roce3 roce1"),
        (AddressFilter(nccl_interfaces="bond"), 0, "roce1 roce2 roce3"),
        (AddressFilter(interfaces="=eth2", nccl_interfaces="eth3"), 2, "roce2"),
    ],
)
def test_nccls_interfaces_limit_only_tcp(asked, socket, expected):
    pair = three_rails(rdma=both(), address_filter=asked)
    assert devices(pair.connect()) == expected
    assert pair.connect(tag="u", transport="tcp").paths[0].local.address == address(socket, 0)
