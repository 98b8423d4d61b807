"""The core's pairing of RDMA ports, and its brokering of queue pairs."""

from dataclasses import replace

import pytest

from ranklink import errors
from ranklinkd.core.records import events
from ranklinkd.core.records.values import (
    Address,
    AddressFilter,
    ChannelSpec,
    Endpoint,
    Gid,
    GidSlot,
    HostAddress,
    Interface,
    Nic,
    Placement,
    Subnet,
)
from ranklinkd.core.routing import rdma_ports
from tests.tools.simulation import PORT, Cluster, Rank, roce

SUBNETS = range(4)


def address(subnet, node):
    return f"10.0.{subnet}.{node + 1}"


def rails(node, *subnets):
    return [roce(f"roce{n}", address(n, node), gid_index=5 + 2 * node) for n in subnets]


def infiniband(number, node, prefix="fe80"):
    gids = (Gid(0, "infiniband", f"{prefix}::{node + 1}:{number}"),)
    return Nic(f"ib{number}", 1, "active", "infiniband", 4096, 200_000, gids=gids)


def tabled(node, subnet, backups):
    endpoint = Endpoint(address(subnet, node), 0, location="device")
    spare = tuple(address(each, node) for each in backups)
    return Placement((Interface(endpoint, 1, "all", backups=spare),))


class Pair:
    """Ranks 0 and 1 on nodes with four Ethernet NICs each, and these RDMA ports."""

    def __init__(
        self,
        *nics,
        placements=None,
        nodes=(0, 1),
        transports=("rdma",),
        rdma=(None, None),
        **options,
    ):
        self.cluster = cluster = Cluster(2)
        for host, own in zip(cluster.hosts, nics, strict=True):
            host.served, host.nics = Address("0.0.0.0", PORT), own
            host.start()
        processes = [cluster.hosts[node].attach(transports=transports) for node in nodes]
        joins = []
        for rank, node in enumerate(nodes):
            machine = tuple(
                HostAddress(address(n, node), Subnet(f"eth{n}", f"10.0.{n}.0/24")) for n in SUBNETS
            )
            options["rdma"] = rdma[rank]
            options["placement"] = placements[rank] if placements else Placement()
            joins.append(cluster.join(processes[rank], rank, 2, interfaces=machine, **options))
        cluster.run()
        self.ranks = [Rank(p, rank, joins[rank].result()) for rank, p in enumerate(processes)]

    def ask(self, tag="t", **spec):
        calls = [r.create(ChannelSpec(1 - r.rank, tag, **spec), timeout=1) for r in self.ranks]
        self.cluster.run(3)
        assert not self.cluster.pipes
        assert not any(rank.process.queues for rank in self.ranks)
        return calls

    def connect(self, **spec):
        """Returns the server's end, having checked that the client's mirrors it."""
        server, client = (call.result()[0].channel for call in self.ask(**spec))
        assert (server.transport, server.note) == (client.transport, client.note)
        assert [p._replace(nic=None) for p in server.paths] == [p.reversed() for p in client.paths]
        return server

    def assert_downgraded(self, reason):
        for call in self.ask("required", transport="rdma"):
            with pytest.raises(errors.Unavailable, match=f"cannot use rdma: .*{reason}"):
                call.result()
        channel = self.connect()
        assert (channel.transport, len(channel.paths)) == ("tcp", len(SUBNETS))
        assert channel.note.startswith("TCP, not RDMA: ")
        assert reason in channel.note


def devices(channel):
    """Of its RDMA paths. A backup's is in brackets."""
    *paths, socket = channel.paths
    assert (channel.transport, socket.nic, socket.weight) == ("rdma", None, 0)
    return " ".join(p.nic.device if p.weight else f"({p.nic.device})" for p in paths)


def test_only_an_active_ports_served_roce_v2_addresses_count():
    nics = [
        roce("holes", "10.0.0.1", gid_index=7),
        roce("down", "10.0.1.1", state="down"),
        replace(roce("unserved", "10.0.2.1"), addresses=()),
        replace(roce("old", "10.0.3.1"), gids=(Gid(0, "roce_v1", "::", "10.0.3.1"),)),
        roce("link_local", "fe80::1"),
        roce("named", "fe80::2"),
    ]
    found = rdma_ports.addresses(nics, [Address("::", PORT), Address("fe80::2", PORT)])
    assert {each.address: each.nic for each in found} == {
        "10.0.0.1": GidSlot("holes", 1, 7),
        "fe80::2": GidSlot("named", 1, 1),
    }


def test_rails_are_weighed_by_the_slower_port_and_management_nics_are_no_loss():
    slow = roce("roce2", address(2, 1), speed=25_000)
    channel = Pair(rails(0, 1, 2), [*rails(1, 1), slow]).connect()
    assert (devices(channel), channel.note) == ("roce1 roce2", "")
    assert [path.weight for path in channel.paths] == [100_000, 25_000, 0]
    assert channel.paths[-1].local.address == address(0, 0)


def test_each_end_uses_the_gid_index_that_its_address_has_now():
    pair = Pair(rails(0, 1), rails(1, 1))
    pair.cluster.hosts[1].set_nics(roce("renamed", address(1, 1), gid_index=9))
    pair.connect()
    slots = [rank.ends()[0].paths[0].nic for rank in pair.ranks]
    assert slots == [GidSlot("roce1", 1, 5), GidSlot("renamed", 1, 9)]


def test_nodes_with_no_rdma_get_tcp_and_no_note():
    channel = Pair([], []).connect()
    assert (channel.transport, channel.note) == ("tcp", "")


def test_one_node_uses_rdma_only_if_asked():
    pair = Pair(rails(0, 1, 2), [], nodes=(0, 0))
    assert pair.connect().transport == "shm"
    assert devices(pair.connect(tag="asked", transport="rdma")) == "roce1"


@pytest.mark.parametrize(
    ("theirs", "options", "reason"),
    [
        ([], {}, "node node1 has no active RDMA port"),
        (rails(1, 2), {}, "no active RDMA port of node node1 has the address 10.0.1.2"),
        ([replace(infiniband(0, 1), addresses=(address(1, 1),))], {}, "one is InfiniBand"),
        (rails(1, 1), {"transports": ()}, "rank 1's client does not drive RDMA"),
    ],
)
def test_with_no_common_port_it_is_tcp_or_an_error(theirs, options, reason):
    Pair(rails(0, 1), theirs, **options).assert_downgraded(reason)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_refuses_loses_that_rail_and_then_rdma(rank):
    pair = Pair(rails(0, 1, 2), rails(1, 1, 2))
    pair.ranks[rank].process.refuses.add("roce1")
    channel = pair.connect(tag="one")
    assert devices(channel) == "roce2"
    assert f"left out: rank {rank} cannot use {address(1, rank)}: cannot open roce1" in channel.note
    pair.ranks[rank].process.refuses.add("roce2")
    pair.assert_downgraded("cannot open roce2")


@pytest.mark.parametrize("node", [0, 1])
def test_a_port_that_has_gone_down_since_the_join_is_left_out_until_it_is_back(node):
    pair = Pair(rails(0, 1, 2), rails(1, 1, 2))
    pair.cluster.hosts[node].set_nics(*rails(node, 2))
    channel = pair.connect()
    assert devices(channel) == "roce2"
    assert "its RDMA port is not active" in channel.note
    pair.cluster.hosts[node].set_nics(*rails(node, 1, 2))
    assert devices(pair.connect(tag="later")) == "roce1 roce2"


def test_a_narrowed_rank_keeps_to_its_ports():
    address_filter = AddressFilter(interfaces="=eth2")
    channel = Pair(rails(0, 1, 2), rails(1, 1, 2), address_filter=address_filter).connect()
    assert (devices(channel), channel.note) == ("roce2", "")


def test_infiniband_ports_pair_in_order_within_a_subnet():
    mine = [infiniband(0, 0), infiniband(1, 0, "fec0"), infiniband(2, 0)]
    channel = Pair(mine, [infiniband(0, 1), infiniband(1, 1)]).connect()
    assert devices(channel) == "ib0 ib2"
    assert [path.remote.address for path in channel.paths[:2]] == ["fe80::2:0", "fe80::2:1"]
    assert "node node1 has no RDMA port to match ib1 of node node0" in channel.note


@pytest.mark.parametrize(
    ("backups", "expected", "remote"),
    [
        (([2], [2]), "roce1 (roce2)", "10.0.2.2"),
        (([2], []), "roce1 (roce2)", "10.0.1.2"),
        (([], [2]), "roce1 (roce1)", "10.0.2.2"),
        (([3, 2], [3, 2]), "roce1 (roce3) (roce2)", "10.0.3.2"),
    ],
)
def test_a_tables_backups_follow_its_rails(backups, expected, remote):
    placements = [tabled(node, 1, backups[node]) for node in (0, 1)]
    channel = Pair(rails(0, 1, 2, 3), rails(1, 1, 2, 3), placements=placements).connect()
    assert (devices(channel), channel.paths[1].remote.address) == (expected, remote)
    assert channel.paths[-1].local.address == address(0, 0), "TCP avoids the RDMA NICs"


@pytest.mark.parametrize("is_early", [True, False])
def test_a_backup_is_promoted_if_the_rail_is_down_from_the_start(is_early):
    placements = [tabled(node, 1, [2]) for node in (0, 1)]
    pair = Pair(rails(0, 1, 2), rails(1, 2) if is_early else rails(1, 1, 2), placements=placements)
    pair.cluster.hosts[1].set_nics(*rails(1, 2))
    assert devices(pair.connect()) == "roce2"


def test_a_rank_that_makes_no_queue_pairs_is_named():
    pair = Pair(rails(0, 1), rails(1, 1))
    pair.ranks[1].process.is_stopped = True
    error = pair.ask()[0].outcome
    assert (type(error), error.ranks) == (errors.Timeout, [1])
    pair.ranks[1].process.is_stopped = False
    assert devices(pair.connect()) == "roce1"


def test_a_lost_path_is_listed_and_the_socket_never_is():
    pair = Pair(rails(0, 1, 2), rails(1, 1, 2))
    channel, rank = pair.connect(), pair.ranks[0]
    rank.host.submit(events.PathNoted(rank.process.caller.session, channel.id, "moved", 0b110))
    (end,) = rank.ends()
    assert (end.note, [path.is_lost for path in end.paths]) == ("moved", [False, True, False])
    rank.host.submit(events.PathNoted(rank.process.caller.session, channel.id, "regained", 0))
    (end,) = rank.ends()
    assert (end.note, [path.is_lost for path in end.paths]) == ("regained", [False] * 3)


def test_a_cut_channel_closes_at_the_far_end_once_the_daemons_meet_again():
    pair = Pair(rails(0, 1), rails(1, 1))
    channel, (rank, peer) = pair.connect(), pair.ranks
    pair.cluster.partition([rank.host])
    rank.host.submit(events.ChannelCut(rank.process.caller.session, channel.id, "no path"))
    pair.cluster.run(5)
    assert (len(rank.ends()), len(peer.ends())) == (0, 1)
    pair.cluster.partition([])
    pair.cluster.run(3)
    assert not peer.process.channels
