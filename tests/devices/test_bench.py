"""`ranklink bench --device`."""

import json
import os

import pytest

from ranklink.cli.bench.settings import OPERATIONS
from tests.devices import accelerator
from tests.tools.benches import CALLS, QUICK, bench, bench_with_a_wrong_byte, check_wrong_bytes
from tests.tools.daemons import cli
from tests.tools.paths import ROOT


def test_it_starts_ranks_that_load_a_plug_in_and_spread_over_its_devices(daemon, scratch):
    (plug_in := scratch / "torch_sim-1.dist-info").mkdir()
    (plug_in / "METADATA").write_text("Name: torch_sim\nVersion: 1\n")
    entry = "[torch.backends]\ntorch_sim = tests.devices.accelerator:install\n"
    (plug_in / "entry_points.txt").write_text(entry)
    path = {"PYTHONPATH": f"{scratch}:{ROOT}", "OMP_NUM_THREADS": "1"}
    done = cli("bench", "--device=SIM", *QUICK, "--run-dir", daemon.run_dir, env=path)
    assert (done.returncode, done.stderr) == (0, "")
    titles, *rows = (line.split()[:4] for line in done.stdout.splitlines()[:-2])
    assert titles == ["TRANSPORT", "DEVICES", "PATH", "OPERATION"]
    assert rows == [
        [transport, "sim:0,sim:1", "staged", operation]
        for transport in ("shm", "tcp")
        for operation in OPERATIONS
    ]


@pytest.mark.parametrize("ids", [(1, 0, 0, 1), (7, 4, 2, 3)])
def test_between_two_nodes_ranks_take_the_devices_of_their_table(launch, nodes, scratch, ids):
    listed = [
        {
            "server_id": nodes[rank // 2].address.partition(":")[0],
            "device": [{"rank_id": str(rank), "device_id": str(device)}],
        }
        for rank, device in enumerate(ids)
    ]
    (table := scratch / "table").write_text(
        json.dumps({"status": "complete", "server_list": listed})
    )
    flags = "--device=sim", *QUICK, "--json"
    first, *others = launch(lambda: bench(*flags), 4, on=nodes, RANK_TABLE_FILE=table)
    assert (first[0], first[2], others) == (0, "", [(0, "", "")] * 3)
    results = json.loads(first[1])["results"]
    assert {(each["transport"], each["device_path"]) for each in results} == {("tcp", "staged")}
    assert {each["operation"] for each in results} == set(OPERATIONS)
    [total] = (each for each in results if each["operation"] == "all-reduce")
    assert total["devices"] == ["sim:1", "sim:0", "sim:0", "sim:1"]


def test_one_rank_may_use_host_memory(launch):
    def main():
        return bench(*QUICK, "--operation=get", *["--device=sim:0"] * int(os.environ["RANK"]))

    (status, out, errors), other = launch(main)
    assert (status, errors, other) == (0, "", (0, "", ""))
    assert out.splitlines()[1].split()[:4] == ["shm", "host,sim:0", "staged", "get"]


def test_one_wrong_byte_on_the_device_fails_every_operation(launch):
    def main():
        rank = int(os.environ["RANK"])
        return [bench_with_a_wrong_byte(rank, each, "--device=sim") for each in CALLS]

    check_wrong_bytes(launch(main), lambda rank: f"sim:{rank}")


def test_a_device_that_cannot_be_used_is_named_with_the_reason(launch):
    def main():
        outcomes = [bench("--device", each) for each in ("tpu", "cuda", "sim:2")]
        accelerator.limit_memory(device=1 << 20)
        return [*outcomes, bench("--device=sim:1", "--size=64M")]

    for outcomes in launch(main):
        assert [status for status, *_ in outcomes] == [2, 1, 2, 1]
        unknown, absent, beyond, full = (errors for *_, errors in outcomes)
        assert "'tpu'; expected a type that PyTorch knows" in unknown
        assert "sees no cuda device, and its accelerator is sim" in absent
        assert "expected an index below 2" in beyond
        assert "sim:1 cannot allocate 67108864 bytes" in full
