"""Ranks with device buffers, beside ranks of the first release, which knows of no device."""

import sys

import pytest

from tests.compat import release
from tests.compat.conftest import start_mixed  # noqa: F401
from tests.compat.job import MIXED
from tests.tools.paths import ROOT

ON_DEVICE = f"""#!{sys.executable}
import runpy, sys
sys.path.insert(0, {str(ROOT)!r})
from tests.devices import accelerator, lending
accelerator.install()
lending.lend_buffers("sim:1")
runpy.run_path(sys.argv[-1])
assert accelerator.counters().bytes_to_device > 0
"""


@pytest.mark.soak
def test_the_first_release_works_with_ranks_on_devices(start_mixed, scratch, monkeypatch):  # noqa: F811
    assert release.is_built(), f"release {release.COMMIT} is not built; run `make release`"
    python = scratch / "on_device"
    python.write_text(ON_DEVICE)
    python.chmod(0o755)
    monkeypatch.setitem(release.PYTHONS, "device", str(python))
    job, _ = start_mixed([each.replace("new", "device") for each in MIXED], ["old", "new"])
    job.wait_for_rounds(1)
    assert job.finish() == ["shm tcp"] * 4
