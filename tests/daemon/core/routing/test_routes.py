"""The core's choice of addresses and rails, on nodes with several NICs."""

from ipaddress import ip_interface

import pytest

from ranklink import errors
from ranklinkd.core.records.values import (
    Address,
    AddressFilter,
    ChannelSpec,
    Endpoint,
    HostAddress,
    Interface,
    Placement,
    Subnet,
)
from tests.tools.simulation import PORT, Cluster, Rank

SPEEDS = {"eth0": 25_000, "eth1": 100_000, "ib0": 0, "docker0": 10_000}


def machine(number):
    addresses = {nic: f"10.0.{subnet}.{number + 1}/24" for subnet, nic in enumerate(SPEEDS)}
    addresses |= {"docker0": "172.17.0.1/16", "lo": "127.0.0.1/8"}
    parsed = {nic: ip_interface(address) for nic, address in addresses.items()}
    return tuple(
        HostAddress(str(each.ip), Subnet(nic, str(each.network)), SPEEDS.get(nic, 0))
        for nic, each in parsed.items()
    )


def start(seed=0, **options):
    cluster = Cluster(2, seed)
    for host in cluster.hosts:
        host.served = Address("0.0.0.0", PORT)
        host.start()
    processes = [host.attach() for host in cluster.hosts]
    joins = [
        cluster.join(process, rank, 2, interfaces=machine(rank), **options)
        for rank, process in enumerate(processes)
    ]
    cluster.run()
    return cluster, [Rank(p, rank, joins[rank].result()) for rank, p in enumerate(processes)]


def ask(ranks):
    return [rank.create(ChannelSpec(1 - rank.rank, "t")) for rank in ranks]


def connect(cluster, ranks):
    calls = ask(ranks)
    cluster.run()
    server, client = (call.result()[0].channel for call in calls)
    assert server.paths == tuple(path.reversed() for path in client.paths)
    assert not cluster.pipes
    return server


def test_rails_are_weighed_by_speed_and_an_unknown_one_counts_as_the_fastest():
    paths = connect(*start()).paths
    assert [(path.local.address, path.remote.address, path.weight) for path in paths] == [
        ("10.0.0.1", "10.0.0.2", 25_000),
        ("10.0.1.1", "10.0.1.2", 100_000),
        ("10.0.2.1", "10.0.2.2", 100_000),
    ]


@pytest.mark.parametrize(
    ("address_filter", "subnets"),
    [
        (AddressFilter(interfaces="eth"), [0, 1]),
        (AddressFilter(interfaces="ib, eth1"), [2, 1]),
        (AddressFilter(interfaces="=eth,ib0"), [2]),
        (AddressFilter(interfaces="^eth,docker"), [2]),
        (AddressFilter(interfaces="^=eth,eth1"), [0, 2]),
        (AddressFilter(family="ipv4"), [0, 1, 2]),
    ],
)
def test_address_filters(address_filter, subnets):
    paths = connect(*start(address_filter=address_filter)).paths
    assert [path.local.address for path in paths] == [f"10.0.{n}.1" for n in subnets]


@pytest.mark.parametrize(
    ("address_filter", "kind", "phrase"),
    [
        (AddressFilter(host_address="10.9.9.9"), errors.Unavailable, "10.9.9.9 .*10.0.1.1 on eth1"),
        (
            AddressFilter(interfaces="eth", family="ipv6"),
            errors.Unavailable,
            "'eth' .* and .*'ipv6'",
        ),
        (AddressFilter(interfaces="^="), errors.InvalidArgument, "names of interfaces"),
        (AddressFilter(family="inet"), errors.InvalidArgument, "'ipv4' or 'ipv6'"),
    ],
)
def test_an_address_filter_that_leaves_nothing_is_refused(address_filter, kind, phrase):
    with pytest.raises(kind, match=phrase):
        start(address_filter=address_filter)


def test_a_rail_that_only_the_server_saw_is_left_out_at_both_ends():
    cluster, ranks = start()
    cluster.mute.add("10.0.1.1")
    channel = connect(cluster, ranks)
    assert [path.local.address for path in channel.paths] == ["10.0.0.1", "10.0.2.1"]
    assert "from 10.0.1.1 to 10.0.1.2 is left out" in channel.note


@pytest.mark.parametrize("seed", range(30))
def test_a_create_that_is_cancelled_midway_keeps_no_rail(seed):
    cluster, ranks = start(seed)
    calls = ask(ranks)
    cluster.run(cluster.random.random() * 0.03)
    calls[seed % 2].cancel()
    cluster.run()
    assert len(connect(cluster, ranks).paths) == 3


def test_the_roster_keeps_backups_and_drops_interfaces_that_no_daemon_can_use():
    inner = Interface(Endpoint("0" * 32, 0, "ub", "device"), 0, "inside")
    outer = Interface(Endpoint("10.0.0.1", 0, location="device"), 1, "all", backups=("10.0.7.1",))
    cluster = Cluster(1)
    placement = Placement((inner, outer))
    join = cluster.join(cluster.hosts[0].attach(), 0, 1, placement=placement)
    cluster.run()
    (kept,) = join.result().roster.members[0].interfaces
    assert (kept.endpoint.port, kept.backups, kept.is_absent) == (PORT, ("10.0.7.1",), False)
