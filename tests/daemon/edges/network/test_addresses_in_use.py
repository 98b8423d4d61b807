"""Which addresses running jobs use, on daemons that have several."""

import json
import signal
import socket

import grpc
import psutil
import pytest

import ranklink
from ranklink.v1.node_pb2 import CheckPeersRequest
from ranklink.v1.node_pb2_grpc import NodeServiceStub
from tests.tools import clusters
from tests.tools.daemons import PATIENCE, cli, eventually, free_port, watching
from tests.tools.inside import exchange, raises
from tests.tools.rail_tables import loopback_rails, note_of, paths_of, write_table
from tests.tools.ranks import each
from tests.tools.raw_rank import RawRank

LARGE = 1 << 20
RAILS = [("127.0.1.2", "127.0.1.3", 2), ("127.0.2.2", "127.0.2.3", 1)]


def mirrored(paths):
    return [(remote, local, weight) for local, remote, weight in paths]


def connect(group, tag="t"):
    channel = group.create_channel(1 - group.rank, tag)
    exchange(channel, nbytes=LARGE)
    return paths_of(channel), note_of(channel)


@pytest.fixture
def rails(scratch):
    return write_table(scratch / "rails.json", [loopback_rails(0), loopback_rails(1)])


def old_table(path, devices, **fields):
    servers = [
        {
            "server_id": f"server{rank}",
            "host_ip": f"127.0.0.{rank + 2}",
            "device": [{"rank_id": rank, "device_id": 0, "device_ip": address, **fields}],
        }
        for rank, address in enumerate(devices)
    ]
    path.write_text(json.dumps({"version": "1.0", "status": "completed", "server_list": servers}))
    return path


def test_a_table_gives_channels_its_rails_and_the_cli_shows_them(rail_nodes, launch, rails, flags):
    def rank(group):
        made = connect(group)
        flags.set(f"up-{group.rank}")
        flags.wait("seen")
        return made

    job = launch.start(rank, on=rail_nodes, RANK_TABLE_FILE=rails)
    job.wait_for(flags, *each("up", range(2)))
    listing = cli("channels", "--run-dir", rail_nodes[0].run_dir).stdout
    flags.set("seen")
    assert job.results() == [(RAILS, ""), (mirrored(RAILS), "")]
    assert "127.0.1.2>127.0.1.3(67%),127.0.2.2>127.0.2.3(33%)" in listing


def test_a_topology_file_narrows_a_jobs_rails(rail_nodes, launch, rails, scratch):
    """Port 0/1 is on no edge, which leaves the first plane as narrow as the second."""
    edges = [clusters.edge("PEER2NET", rank, ["0/0", "0/4"]) for rank in range(2)]
    peers = [{"local_id": rank} for rank in range(2)]
    topology = scratch / "topology.json"
    topology.write_text(json.dumps({"version": "2.0", "peer_list": peers, "edge_list": edges}))
    even = [(local, remote, 1) for local, remote, _ in RAILS]
    results = launch(connect, on=rail_nodes, RANK_TABLE_FILE=rails, RANKLINK_TOPOLOGY_FILE=topology)
    assert results == [(even, ""), (mirrored(even), "")]


def test_device_host_and_mixed_pairs(rail_nodes, launch, scratch):
    def rank(group):
        peer, seen = 1 - group.rank, []
        kinds = [{e.location: e for e in group.endpoints(each)} for each in range(2)]
        for locations in ((a, b) for a in ("device", "host") for b in ("device", "host")):
            ends = [kind[location] for kind, location in zip(kinds, locations, strict=True)]
            channel = group.create_channel(peer, "t", local=ends[group.rank], remote=ends[peer])
            exchange(channel)
            assert channel.endpoints == (ends[group.rank], ends[peer])
            seen += paths_of(channel)
        assert group.create_channel(peer, "t").reused, "the default is device to device"
        group.barrier()
        return seen

    table = old_table(scratch / "table.json", ["127.0.1.2", "127.0.1.3"])
    expected = [(f"127.0.{a}.2", f"127.0.{b}.3", 1) for a in (1, 0) for b in (1, 0)]
    assert launch(rank, on=rail_nodes, RANK_TABLE_FILE=table) == [expected, mirrored(expected)]


@pytest.mark.parametrize("namer", [0, 1])
def test_naming_an_endpoint_at_either_end_gives_one_path(rail_nodes, launch, rails, namer):
    def rank(group):
        peer = 1 - group.rank
        named = {"local": group.endpoints(namer)[0]} if group.rank == namer else {}
        wide = group.create_channel(peer, "t", **named)
        narrow = group.create_channel(peer, "t", **{("local", "remote")[group.rank]: "127.0.2.2"})
        for channel in (wide, narrow):
            exchange(channel, nbytes=LARGE)
        return [[path[:2] for path in paths_of(channel)] for channel in (wide, narrow)]

    assert launch(rank, on=rail_nodes, RANK_TABLE_FILE=rails)[0] == [[RAILS[0][:2]], [RAILS[1][:2]]]


def test_a_device_address_that_a_node_lacks_falls_back_visibly(rail_nodes, launch, scratch):
    def rank(group):
        assert [e.location for e in group.endpoints(1)] == ["host"]
        return connect(group)

    table = old_table(scratch / "table.json", ["127.0.1.2", "127.0.9.3"])
    note = "falls back to the host address: the device address 127.0.9.3 is not on its node"
    with watching(rail_nodes[0], "--job", scratch.name) as reader:
        results = launch(rank, on=rail_nodes, job=scratch.name, RANK_TABLE_FILE=table)
        event = next(line for line in reader.stdout if "downgraded" in line or "rank_gone" in line)
    for (paths, noted), ends in zip(results, ((2, 3), (3, 2)), strict=True):
        assert ([path[:2] for path in paths], noted) == (
            [tuple(f"127.0.0.{n}" for n in ends)],
            note,
        )
    assert note in event


def test_two_jobs_use_one_table_with_ports_at_once(rail_nodes, launch, scratch, flags):
    def rank(group):
        peer = 1 - group.rank
        hosts = [group.endpoints(each)[-1] for each in (group.rank, peer)]
        device = group.create_channel(peer, "t")
        host = group.create_channel(peer, "t", local=hosts[0], remote=hosts[1])
        flags.set(f"{group.name}-{group.rank}")
        flags.wait("seen")
        for channel in (device, host):
            exchange(channel)
        return [end.port for channel in (device, host) for end in channel.endpoints]

    before = rail_nodes[0].ports()
    device = free_port()
    host = eventually(lambda: (port := free_port()) != device and port)
    devices = ["127.0.1.2", "127.0.1.3"]
    table = old_table(scratch / "table.json", devices, device_port=device, host_port=host)
    jobs = [launch.start(rank, on=rail_nodes, RANK_TABLE_FILE=table) for _ in range(2)]
    for job in jobs:
        job.wait_for(flags, *each(job.name, range(2)))
    assert rail_nodes[0].ports() == sorted([*before, device, host])
    flags.set("seen")
    for job in jobs:
        assert job.results() == [[device, device, host, host]] * 2
    eventually(lambda: rail_nodes[0].ports() == before)


def test_a_table_port_outside_the_range_gives_way_to_the_daemons(rail_nodes, launch, scratch):
    def rank(group):
        _, note = connect(group)
        for end in range(2):
            assert f"rank {end} uses its daemon's own port: the rank table's port 60001" in note
        return group.endpoints(group.rank)[0].port

    table = old_table(scratch / "table.json", ["127.0.1.2", "127.0.1.3"], device_port=60001)
    assert launch(rank, on=rail_nodes, RANK_TABLE_FILE=table) == rail_nodes[0].ports()[:2]
    assert "port 60001 is outside the port_range" in rail_nodes[0].log()


def test_a_rail_that_leads_to_a_stranger_is_left_out_and_tried_once(start_nodes, launch, scratch):
    def rank(group):
        return [connect(group, tag) for tag in "abc"]

    nodes, port = start_nodes(2, subnets=3), free_port()
    table = write_table(scratch / "t.json", [*map(loopback_rails, (0, 1))], device_port=port)
    with socket.create_server(("127.0.2.2", port)) as stranger:
        job = launch.start(rank, on=nodes, RANK_TABLE_FILE=table)
        stranger.settimeout(30)
        with stranger.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request")
            results = job.results()
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()
    for made, expected in zip(results, (RAILS[:1], mirrored(RAILS[:1])), strict=True):
        for paths, note in made:
            assert paths == expected
            assert "127.0.2.2" in note
            assert "is left out" in note
    assert "is not the daemon of node node0" in nodes[1].log()


def test_rails_outlast_a_restart_of_both_daemons(start_nodes, launch, rails, flags):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        flags.set(f"up-{group.rank}")
        flags.wait("restarted")
        exchange(channel, nbytes=LARGE)
        assert group.create_channel(1 - group.rank, "t").reused
        return connect(group, "new")

    nodes = start_nodes(2, subnets=3)
    job = launch.start(rank, on=nodes, RANK_TABLE_FILE=rails)
    job.wait_for(flags, *each("up", range(2)))
    before = [node.channels()[0]["paths"] for node in nodes]
    assert [len(paths) for paths in before] == [2, 2]
    for number, node in enumerate(nodes):
        node.stop(signal.SIGKILL)
        node.start()
        eventually(lambda node=node, number=number: node.held() == {number: ("running", 1)})
    assert [node.channels()[0]["paths"] for node in nodes] == before
    flags.set("restarted")
    assert job.results() == [(RAILS, ""), (mirrored(RAILS), "")]


def test_nodes_whose_tables_differ_get_a_mismatch(rail_nodes, launch, rails, scratch):
    def rank():
        with raises(ranklink.Mismatch, "rank table differs", "node0", "node1"):
            ranklink.init()

    wider = [(node, [(a, 3) for a, _ in nics]) for node, nics in map(loopback_rails, (0, 1))]
    tables = rails, write_table(scratch / "wider.json", wider)
    jobs = [
        launch.start(rank, ranks=[n], on=rail_nodes, job=scratch.name, RANK_TABLE_FILE=table)
        for n, table in enumerate(tables)
    ]
    for job in jobs:
        job.results()


def test_a_root_may_name_its_node_and_several_addresses(nodes, launch):
    def refused():
        with raises(ranklink.Unavailable, "no address that leads away"):
            ranklink.init(root=f"node0={nodes[1].address}")
        with raises(ranklink.InvalidArgument, "only IP addresses"):
            ranklink.init(root="node0=localhost")

    # The first is the other node's own, as a container bridge's would be, and the second is dead.
    root = f"node0={nodes[1].address},127.0.0.9:{free_port()},{nodes[0].address}"
    assert launch(lambda group: group.size, on=nodes, RANKLINK_ROOT=root) == [2, 2]
    launch(refused, on=nodes, ranks=[1])


def test_a_node_connects_only_from_the_addresses_that_it_was_given(rail_nodes, launch, rails):
    def rank(group):
        connect(group)
        connections = (
            psutil.Process(pid).net_connections("tcp") for pid in (None, pids[group.rank])
        )
        hosts = {c.laddr.ip for each in connections for c in each if c.raddr}
        group.barrier()
        return hosts

    pids = [node.process.pid for node in rail_nodes]
    seen = launch(rank, on=rail_nodes, RANK_TABLE_FILE=rails)
    assert seen == [{f"127.0.{subnet}.{host}" for subnet in range(3)} for host in (2, 3)]


def test_a_link_and_a_channel_with_no_rank_table_use_the_listen_addresses(
    make_daemon, key_file, launch
):
    def rank(group):
        connect(group)
        # The daemon has the link, and the rank has the channel.
        seen = [
            {
                (c.laddr.ip, c.raddr.ip)
                for c in psutil.Process(pid).net_connections("tcp")
                if c.raddr
            }
            for pid in (nodes[group.rank].process.pid, None)
        ]
        group.barrier()
        return seen

    port, hosts = free_port(), ("127.0.0.8", "127.0.0.9")
    nodes = [make_daemon(f"--key-file={key_file}", listen=[f"{h}:{port}"]).start() for h in hosts]
    assert launch(rank, on=nodes) == [[{hosts}] * 2, [{hosts[::-1]}] * 2]


def test_links_and_checks_leave_from_the_nearest_address_or_not_at_all(rail_nodes):
    with socket.create_server(("127.0.2.9", 0)) as peer, RawRank(rail_nodes[0].run_dir) as rank:
        rank.attach()
        peer.settimeout(PATIENCE)
        address, stub = f"127.0.2.9:{peer.getsockname()[1]}", NodeServiceStub(rank.api)
        request = CheckPeersRequest(peers=[address, "[::1]:1"], timeout=0.2)
        checks = stub.CheckPeers(request, metadata=rank.metadata).checks
        assert [check.outcome for check in checks] == ["no_answer", "unreachable"]
        assert "listens on no address that leads there" in checks[1].detail
        with raises(grpc.RpcError, "cannot reach the root"):
            rank.join("j", 1, 2, root=address, timeout=0.2)
        for _ in ("check", "link"):
            connection, (origin, _) = peer.accept()
            connection.close()
            assert origin == "127.0.2.2"
