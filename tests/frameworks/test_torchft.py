"""torchft listens on every address, so it runs in a network namespace that has only loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tools.paths import ROOT

# Every process ends with the first, which is the PID namespace's init.
ALONE = ["unshare", "--net", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
ALONE += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.fixture
def run(scratch):
    def run(program, word):
        """Returns the lines that start with `word`. The ranks start a private daemon."""
        environment = os.environ | {
            "PYTHONPATH": ROOT / ".tools/torchft",
            "XDG_RUNTIME_DIR": scratch,
            "OMP_NUM_THREADS": "1",
        }
        command = [*ALONE, sys.executable, Path(__file__).with_name(program)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return [line for line in done.stdout.splitlines() if line.startswith(word)]

    return run


def test_torchft_s_checks_of_each_operation(run):
    assert {"passed allreduce", "passed send/recv"} < {*run("torchft_operations.py", "passed")}


@pytest.mark.timeout(300)
def test_replicas_go_on_without_one_and_take_it_back(run):
    first, *others = run("torchft_replicas.py", "result")
    assert first.startswith("result ([3, 2, 3], ")
    assert others == [first] * 2
