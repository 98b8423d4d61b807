"""The Go example, which the Makefile builds from the protos."""

from tests.tools.paths import ROOT
from tests.tools.wheels import run


def test_it_creates_updates_and_destroys_a_channel(daemon):
    assert run(ROOT / "build/go/example", "-run-dir", daemon.run_dir).splitlines() == [
        "created weights_0_1",
        "rank 1 sees inbox, of 4096 bytes",
        "destroyed it; rank 1 has 0 channels",
    ]
