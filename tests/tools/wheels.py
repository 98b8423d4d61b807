"""The last commit as pip builds it from a git URL: the system's Python, no verbs headers."""

import functools
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A service cannot use an interpreter in a home directory, as the tests' own may be.
SYSTEM_PYTHON = "/usr/bin/python3"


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


@functools.cache
def build_wheel(directory):
    """Its dependencies lie beside it, and `directory`/venv is an environment that has only pip."""
    run(SYSTEM_PYTHON, "-m", "venv", directory / "venv")
    wheels = directory / "wheels"
    pip = [*_WITHOUT_VERBS, directory / "venv/bin/pip"]
    # Optimising takes most of a build's time, and every other test has an optimised one.
    quick = os.environ | {"SKBUILD_CMAKE_DEFINE": "CMAKE_CXX_FLAGS_RELEASE=-O0"}
    run(*pip, "wheel", "--wheel-dir", wheels, f"git+{ROOT.as_uri()}", env=quick)
    (wheel,) = wheels.glob("ranklink-*.whl")
    return wheel
