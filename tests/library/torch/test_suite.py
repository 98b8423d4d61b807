"""PyTorch's own distributed tests: those that Gloo passes under a third-party name."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = Path(__file__).parent / "suite"
NAMES = (SUITE / "expected.txt").read_text().split()


@pytest.mark.timeout(600)
def test_pytorch_s_own_tests_pass(daemon, scratch, repeats):
    names = repeats(NAMES[1::5], NAMES)
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "--config-file=/dev/null"]
    command += ["-p", "no:cacheprovider", "--rootdir=."]
    command += [f"driver.py::TestBackend::{name}" for name in names]
    environment = {"RANKLINK_RUN_DIR": daemon.run_dir, "TEMP_DIR": scratch, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command, cwd=SUITE, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1].startswith(f"{len(names)} passed"), done.stdout[-20000:]
