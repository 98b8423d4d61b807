"""`ranklink bench` on host memory. tests/devices has it with --device."""

import json
import os
import sys

import pytest

from ranklink.cli.bench.settings import OPERATIONS
from tests.tools.benches import CALLS, QUICK, bench, bench_with_a_wrong_byte, check_wrong_bytes
from tests.tools.daemons import cli
from tests.tools.documents import TABLES

EVERY_OPERATION = [f"--operation={each}" for each in OPERATIONS]


def test_bench_reports_each_figure(daemon):
    sizes = ["--size", "8", "--size", "1MiB"]
    done = cli("bench", "--json", "--seconds", 0.01, *sizes, "--run-dir", daemon.run_dir)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert {(r["transport"], r["operation"], r["bytes"]) for r in results} == {
        (transport, operation, nbytes)
        for transport in ("shm", "tcp")
        for operation in ("ping-pong", "put")
        for nbytes in (8, 1 << 20)
    }
    assert all(result["microseconds"] > 0 for result in results)


def test_under_a_launcher_each_process_is_a_rank_and_pairs_span_the_nodes(launch, nodes):
    first, *others = launch(lambda: bench(*QUICK, *EVERY_OPERATION, "--json"), 4, on=nodes)
    assert others == [(0, "", "")] * 3
    results = json.loads(first[1])["results"]
    assert {(r["transport"], r["device_path"], *set(r["devices"])) for r in results} == {
        ("tcp", None, "host")
    }
    pairs = [(each, pair) for each in OPERATIONS[:-1] for pair in ([0, 2], [1, 3])]
    found = [(result["operation"], result["ranks"]) for result in results]
    assert sorted(found) == sorted([*pairs, ("all-reduce", [0, 1, 2, 3])])


def test_a_table_of_version_1_1_joins_two_nodes(launch, nodes, scratch):
    listed = [
        {"node_addr": node.address.partition(":")[0], "ranks": [{"rank_id": str(rank)}]}
        for rank, node in enumerate(nodes)
    ]
    table = scratch / "table"
    table.write_text(json.dumps({"status": "completed", "version": "1.1", "node_list": listed}))
    (status, out, errors), other = launch(
        lambda: bench(*QUICK, "--rank-table", table), on=nodes, WORLD_SIZE=""
    )
    assert (status, errors, other) == (0, "", (0, "", ""))
    assert [line.split()[:2] for line in out.splitlines()[:3]] == [
        ["TRANSPORT", "OPERATION"],
        ["tcp", "ping-pong"],
        ["tcp", "put"],
    ]


def test_one_wrong_byte_fails_every_operation_at_every_rank(launch):
    def rank():
        return [bench_with_a_wrong_byte(int(os.environ["RANK"]), each) for each in CALLS]

    assert tuple(CALLS) == OPERATIONS
    check_wrong_bytes(launch(rank), lambda rank: "host")


def test_ranks_with_different_flags_are_told(launch):
    for status, _, errors in launch(lambda: bench(f"--size=1{os.environ['RANK']}")):
        assert status == 1
        assert "[10]" in errors
        assert "[11]" in errors
        assert "give every rank the same flags" in errors


def test_a_device_needs_pytorch(launch):
    def rank():
        sys.modules["torch"] = None
        return bench("--device=cuda")

    [(status, _, errors)] = launch(rank, ranks=[0])
    assert status == 1
    assert errors.startswith("ranklink: bench: --device needs PyTorch")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--device", "CPU"], "leave it out for host memory"),
        (["--device", "cuda:-1"], "such as cuda or npu:1"),
        (["-n", 3], "the number of ranks is 3; expected an even number"),
        (["--rank-table", TABLES / "nodes.json"], "has 2 servers, and this process has no rank"),
        (["--rank-table", TABLES / "nodes.json", "-n", 2], "expected 4, the number of ranks in"),
    ],
)
def test_wrong_flags(daemon, flags, said):
    done = cli("bench", *flags, "--run-dir", daemon.run_dir)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr
