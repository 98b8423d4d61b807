"""The recipes in clients/examples, against the same programs on Gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.tools.paths import ROOT

FRAMEWORKS = ROOT / ".tools/frameworks"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture
def train(daemon, scratch):
    """Returns the weights that each of two ranks ends with."""
    environment = os.environ | {
        "PYTHONPATH": next(FRAMEWORKS.glob("lib/python*/site-packages")),
        # DeepSpeed compiles an extension with the ninja that was installed beside it.
        "PATH": f"{os.environ['PATH']}:{FRAMEWORKS}/bin",
        "TORCH_EXTENSIONS_DIR": FRAMEWORKS / "extensions",
        "RANKLINK_RUN_DIR": daemon.run_dir,
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }

    def train(source, backend):
        directory = scratch / backend
        directory.mkdir()
        (directory / "recipe.py").write_text(source.replace('"ranklink"', f'"{backend}"'))
        rank = Path(__file__).with_name("save_weights.py")
        command = [*TORCHRUN, "--nproc-per-node=2", rank, "recipe.py"]
        done = subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert done.stdout.count(f"trained on {backend}") == 2
        return [torch.load(directory / f"weights{rank}.pt") for rank in range(2)]

    return train


@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", ["trainer", "lightning", "deepspeed"])
def test_a_recipe_gives_gloo_s_weights(train, framework):
    source = (ROOT / f"clients/examples/with_{framework}.py").read_text()
    assert "import ranklink" not in source
    # The ranks see different data, so they agree only if they have shared their gradients.
    expected, *others = train(source, "gloo") + train(source, "ranklink")
    for weights in others:
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
