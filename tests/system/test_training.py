"""Training under torchrun."""

import json
import re
import sys

import pytest

from tests.tools.paths import ROOT

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
FORKING = [sys.executable, ROOT / "tests/tools/forking_torchrun.py"]
STANDALONE = ["--standalone", "--local-addr=127.0.0.1"]


def start(site, *command, on=0):
    site.start(*command, on=on, RANKLINK_RUN_DIR=site.hosts[on].run_dir, GLOO_SOCKET_IFNAME="eth0")


@pytest.mark.timeout(300)
def test_three_ways_to_train_give_gloo_s_losses_across_two_hosts(make_site, scratch):
    site = make_site(2)
    for number in range(2):
        flags = ["--nnodes=2", f"--node-rank={number}", f"--master-addr={site.hosts[0].address}"]
        start(site, *FORKING, *flags, ROOT / "tests/tools/train_transformer.py", scratch, on=number)
    site.finish()
    for rank in range(2):
        results = json.loads((scratch / f"losses{rank}.json").read_text())
        assert list(results["ranklink"]) == ["ddp", "fsdp2", "pipeline"]
        for way, losses in results["ranklink"].items():
            assert losses == pytest.approx(results["gloo"][way], rel=1e-5)
            assert len(losses) == 20
            assert rank == 0 or losses[-1] < losses[0] / 2


@pytest.mark.timeout(300)
def test_a_killed_worker_is_named_and_the_restart_finishes(make_site, scratch):
    site, worker = make_site(1), ROOT / "tests/tools/restarted_worker.py"
    start(site, *FORKING, *STANDALONE, "--nproc-per-node=3", "--max-restarts=1", worker, scratch)
    site.finish()
    for rank in (0, 2):
        assert re.search(
            r"rank 1 \(node host0, pid \d+\) has died", (scratch / f"error{rank}").read_text()
        )
    assert [(scratch / f"finished{rank}").read_text() for rank in range(3)] == ["1"] * 3


def test_the_ddp_example(make_site):
    site = make_site(1)
    start(site, *TORCHRUN, *STANDALONE, "--nproc-per-node=2", ROOT / "clients/examples/ddp.py")
    assert "after 100 steps: 0.0000" in site.finish()


def test_the_example_that_pushes_weights(make_site):
    site = make_site(1)
    for role in ("serve", "train"):
        start(site, sys.executable, ROOT / "clients/examples/push_weights.py", role)
    assert "version 2 adds eight ones up to 8.0" in site.finish()
