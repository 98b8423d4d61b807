"""The last commit as pip builds it from a git URL: the system's Python, no verbs headers."""

import os
import subprocess
import tempfile
from pathlib import Path

from tests.tools.paths import ROOT

# A service cannot use an interpreter in a home directory, as the tests' own may be.
SYSTEM_PYTHON = "/usr/bin/python3"
# Optimising takes most of a build's time, and every other test has an optimised one.
UNOPTIMISED = {"SKBUILD_CMAKE_DEFINE": "CMAKE_CXX_FLAGS_RELEASE=-O0"}

# As on a machine without libibverbs-dev. Every other test has a build with the headers.
_WITHOUT_VERBS = [
    "unshare",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs none "$0" && exec "$@"',
    "/usr/include/infiniband",
]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_wheel():
    """Its dependencies lie beside it. It is built once for each commit."""
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    wheels = ROOT / "build/wheels" / commit
    if not wheels.exists():
        wheels.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=wheels.parent) as directory:
            venv, built = Path(directory, "venv"), Path(directory, "built")
            run(SYSTEM_PYTHON, "-m", "venv", venv)
            quick = os.environ | UNOPTIMISED
            pip = [*_WITHOUT_VERBS, venv / "bin/pip"]
            locked = Path(directory, "constraints.txt")
            locked.write_text(run(SYSTEM_PYTHON, ROOT / "deploy/constraints.py"))
            run(*pip, "wheel", "-c", locked, "-w", built, f"git+{ROOT.as_uri()}", env=quick)
            built.rename(wheels)
    (wheel,) = wheels.glob("ranklink-*.whl")
    return wheel


if __name__ == "__main__":
    build_wheel()
