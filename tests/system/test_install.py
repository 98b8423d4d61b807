"""What a user gets from pip, away from the checkout."""

import os
import shutil
import subprocess

import pytest

from tests.tools.paths import ROOT
from tests.tools.patience import PATIENCE
from tests.tools.wheels import SYSTEM_PYTHON, build_wheel, run


@pytest.mark.timeout(900)
def test_a_wheel_built_from_a_git_url_installs_and_runs(scratch, private):
    wheel, bin_dir = build_wheel(), scratch / "venv/bin"
    run(SYSTEM_PYTHON, "-m", "venv", bin_dir.parent)
    demo = shutil.copy(ROOT / "clients/examples/demo.py", scratch)
    environment = os.environ | private | {"PATH": f"{bin_dir}{os.pathsep}{os.defpath}"}
    run(bin_dir / "pip", "install", "--no-compile", "--no-index", "-f", wheel.parent, wheel)
    said = run("ranklink", "run", "-n", "2", "--", "python", demo, cwd=scratch, env=environment)
    assert "2 ranks moved and checked their data" in said
    report = subprocess.run(
        ["ranklink", "doctor"], env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert "built without the verbs headers; install libibverbs-dev" in report.stdout
