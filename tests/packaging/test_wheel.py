"""The wheel that `make wheel` built, as a user with no compiler installs it."""

import json
import os
import platform
import shutil
import sys
import zipfile

import pytest

from tests.tools.paths import ROOT
from tests.tools.wheels import run

PLATFORM = f"manylinux_2_28_{platform.machine()}"
# A host with no RDMA device lists none or raises, but either way only after loading libibverbs.
LIST_PORTS = """
import contextlib, ranklink.errors, ranklink.nics
with contextlib.suppress(ranklink.errors.Unavailable):
    ranklink.nics.list_ports()
print(open("/proc/self/maps").read())
"""


@pytest.fixture
def wheel():
    (found,) = ROOT.glob(f"dist/ranklink-*-cp3{sys.version_info.minor}-{PLATFORM}.whl")
    return found


def test_auditwheel_finds_nothing_needed_beyond_an_old_glibc(wheel):
    report = json.loads(run("auditwheel", "show", "--json", wheel))
    assert report["overall_tag"] == PLATFORM
    assert not report["external_libs"]


def test_it_has_the_protos_for_clients_in_other_languages(wheel):
    protos = list(ROOT.glob("protos/ranklink/v1/*.proto"))
    assert protos
    with zipfile.ZipFile(wheel) as archive:
        for proto in protos:
            assert archive.read(f"ranklink/{proto.relative_to(ROOT)}") == proto.read_bytes()


def test_the_module_looks_for_no_library_in_the_checkout(wheel, scratch):
    with zipfile.ZipFile(wheel) as archive:
        modules = [archive.extract(n, scratch) for n in archive.namelist() if n.endswith(".so")]
    assert modules
    assert not run("patchelf", "--print-rpath", *modules).strip()


@pytest.mark.timeout(600)
def test_it_installs_with_no_compiler_runs_a_job_and_has_the_verbs_code(wheel, scratch, private):
    run(sys.executable, "-m", "venv", scratch / "venv")
    demo = shutil.copy(ROOT / "clients/examples/demo.py", scratch)
    user = {"cwd": scratch, "env": os.environ | private | {"PATH": str(scratch / "venv/bin")}}
    run("pip", "install", "--no-compile", "--only-binary", ":all:", wheel, **user)
    said = run("ranklink", "run", "-n", "2", "--", "python", demo, **user)
    assert "2 ranks moved and checked their data" in said
    assert "libibverbs.so" in run("python", "-c", LIST_PORTS, **user)
