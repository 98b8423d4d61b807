"""The release that today's code must work beside, built once from the git history."""

import os
import shutil
import subprocess
import sys

from tests.tools.paths import ROOT
from tests.tools.wheels import UNOPTIMISED, run

COMMIT = "22c2794"
_HOME = ROOT / ".tools" / f"release-{COMMIT}"
_BUILT = _HOME / "built"
SOURCE = _HOME / "source"
PYTHONS = {"old": str(_HOME / "venv/bin/python"), "new": sys.executable}


def is_built():
    return _BUILT.exists()


def build():
    """Its dependencies are those of its own lock file."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(
            f"cannot read release {COMMIT} ({archive.stderr.decode().strip()}); the compatibility "
            "tests need a clone with its history, so run `git fetch --unshallow`"
        )
    shutil.rmtree(_HOME, ignore_errors=True)
    SOURCE.mkdir(parents=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=SOURCE, check=True)
    environment = os.environ | UNOPTIMISED | {"UV_PROJECT_ENVIRONMENT": str(_HOME / "venv")}
    flags = ["--locked", "--no-dev", "--no-editable", "--compile-bytecode"]
    uv = ROOT / ".tools/uv/bin/uv"
    run(uv, "sync", *flags, "--python", sys.executable, cwd=SOURCE, env=environment)
    _BUILT.touch()


if __name__ == "__main__" and not is_built():
    build()
