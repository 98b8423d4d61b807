from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from ranklink.errors import InvalidArgument, Unavailable
from ranklink.v1.topology_pb2 import DescribeTableRequest, PlanLinksRequest
from ranklink.v1.topology_pb2_grpc import TopologyServiceStub
from ranklinkd.core.work import finish
from ranklinkd.edges.api import rank_tables
from tests.tools import clusters
from tests.tools.daemons import PATIENCE, cli, eventually
from tests.tools.documents import TABLES, edit, sample
from tests.tools.probes import check


def test_the_tree_is_drawn_with_no_daemon_running(private):
    done = cli("table", TABLES / "super_pods.json", env=private)
    assert done.stdout.splitlines() == [
        "format 1.2: 4 ranks on 3 servers in 2 pods",
        "|- pod east",
        "|  |- server ash (192.0.2.1)",
        "|  |  |- rank 0: device 0",
        "|  |  `- rank 1: device 1",
        "|  `- server birch (192.0.2.2)",
        "|     `- rank 2: device 0",
        "`- pod west",
        "   `- server cedar (192.0.2.3)",
        "      `- rank 3: device 0",
    ]


def test_ranks_on_the_host_are_drawn_and_linked_to_devices(daemon):
    done = cli("table", TABLES / "nodes.json", "--link", 0, 1, "--run-dir", daemon.run_dir)
    lines = done.stdout.splitlines()
    assert lines[:5] == [
        "format 1.1: 4 ranks on 2 servers",
        "|- server 192.0.2.1",
        "|  `- rank 1: device 3",
        "`- server 192.0.2.2",
        "   `- rank 0: host",
    ]
    assert lines[7].split()[:4] == ["1", "0", "192.0.2.2", "198.51.100.1"]
    summary = {"format": "clusterd", "world_size": 3, "servers": 2}
    assert daemon.report("table", TABLES / "clusterd.json") == summary


def test_json(daemon):
    summary = {"format": "2.0", "world_size": 2, "servers": 2}
    assert daemon.report("table", TABLES / "layers.json") == summary
    report = daemon.report("table", TABLES / "layers.json", "--link", "1", "0")
    assert report.items() >= (summary | {"rule": "two_dies"}).items()
    assert report["links"] == [
        {"layer": 2, "local": "2001:db8::2", "remote": "2001:db8::1", "die": 1, "bandwidth": 2},
        {"layer": 2, "local": "198.51.100.2", "remote": "198.51.100.1", "die": 0, "bandwidth": 1},
    ]


def test_a_large_table_with_its_topology_file_and_another_engine(daemon, scratch):
    (scratch / "table").write_bytes(edit(clusters.cluster(1024), {}))
    (scratch / "topology").write_bytes(edit(clusters.topology(), {}))
    flags = "--topology", "topology", "--link", 0, 9, "--engine", "CCU", "--run-dir", daemon.run_dir
    lines = cli("table", "table", *flags, cwd=scratch).stdout.splitlines()
    assert lines[0] == "format 2.0: 1024 ranks on 128 servers in 16 pods"
    assert lines[8].split() == ["1", "1", clusters.eid(0, 9), clusters.eid(9, 9), "1", "4"]
    assert "the ccu engine cannot drive 198.18.0.0" in lines[9]
    assert lines[-1].startswith("1 link, by the rule widest_die: ")


@pytest.mark.parametrize(
    ("changes", "flags", "status", "said"),
    [
        ({"status": "initializing"}, [], 1, "t.json: rank table: status is 'initializing'"),
        ({"rank_count": "3abc"}, [], 2, "t.json: rank table: rank_count is '3abc'"),
        ({}, ["--link", 0, -1], 2, "--link is -1"),
        ({}, ["--link", 0, 1, "--engine", "steam"], 2, "engine is 'steam'; expected one of cpu"),
        ({"rank_list[1].level_list[1].net_layer": 3}, ["--link", 0, 1], 1, "0 and 1 have no link"),
    ],
)
def test_refusals(daemon, scratch, changes, flags, status, said):
    (scratch / "t.json").write_bytes(edit(sample("layers"), changes))
    done = cli("table", scratch / "t.json", *flags, "--run-dir", daemon.run_dir)
    assert (done.returncode, done.stdout) == (status, "")
    assert said in done.stderr


def test_a_daemon_parses_once_and_answers_meanwhile(daemon):
    data = edit(clusters.cluster(300), {})
    process = psutil.Process(daemon.process.pid)
    with daemon.grpc() as channel, ThreadPoolExecutor(3) as pool:
        stub = TopologyServiceStub(channel)
        request = DescribeTableRequest(rank_table=data)
        answers = [pool.submit(stub.DescribeTable, request, PATIENCE) for _ in range(3)]
        (parser,) = eventually(
            lambda: [each for each in process.children() if "ranklinkd.topology" in each.cmdline()]
        )
        parser.suspend()
        try:
            assert check(channel) == "SERVING"
            assert not any(answer.done() for answer in answers)
        finally:
            parser.resume()
        assert [answer.result().world_size for answer in answers] == [300] * 3
        spent = process.cpu_times().children_user
        plan = stub.PlanLinks(PlanLinksRequest(rank_table=data, rank=299, peer=0), PATIENCE)
    assert process.cpu_times().children_user == spent
    assert [link.local.address for link in plan.links] == ["198.18.1.43"]


async def test_a_failed_parser_is_tried_again_and_a_refusal_comes_back(monkeypatch):
    reader, data = rank_tables.RankTables(), edit(clusters.cluster(300), {"rank_count": 1})

    async def run(steps):
        return finish(steps)

    files = {"rank_table": memoryview(data)}
    call = SimpleNamespace(user=None, files=files, run=run, drop_files=lambda: None)
    with monkeypatch.context() as patch:
        patch.setattr(rank_tables, "_PARSER", ("false",))
        with pytest.raises(Unavailable, match="parser did not finish"):
            await reader.read(call)
    with pytest.raises(InvalidArgument, match="rank_count is 1; expected 300"):
        await reader.read(call)
