"""What a user gets from pip, away from the checkout. Both come from the last commit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(900)
def test_a_git_url_and_a_wheel_both_install_and_run(scratch, private):
    bin_dir, url = scratch / "venv/bin", f"git+{ROOT.as_uri()}"
    demo = shutil.copy(ROOT / "clients/examples/demo.py", scratch)
    environment = os.environ | private | {"PATH": f"{bin_dir}{os.pathsep}{os.defpath}"}
    run(sys.executable, "-m", "venv", bin_dir.parent)

    def install_and_run(*arguments):
        run(bin_dir / "pip", "install", "--no-compile", *arguments, cwd=scratch)
        said = run("ranklink", "run", "-n", "2", "--", "python", demo, cwd=scratch, env=environment)
        assert "2 ranks moved and checked their data" in said

    install_and_run(url)
    run(bin_dir / "pip", "wheel", "--no-deps", url, cwd=scratch)
    install_and_run("--no-deps", "--force-reinstall", *scratch.glob("ranklink-*.whl"))
