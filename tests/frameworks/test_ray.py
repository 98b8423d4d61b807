"""The tensor transport, under a real Ray that has only a loopback of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tools.paths import ROOT

# The PID namespace ends whatever Ray leaves behind.
ALONE = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc", "--map-root-user"]
ALONE += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.mark.timeout(300)
def test_actors_pass_tensors_and_outlive_their_source(scratch):
    environment = os.environ | {
        "PYTHONPATH": f"{ROOT}:{ROOT}/.tools/ray",
        "XDG_RUNTIME_DIR": str(scratch),
    }
    command = [*ALONE, sys.executable, Path(__file__).with_name("ray_actors.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "every check has passed" in done.stdout
