"""It imports PyTorch only in ranks, since pytest-xdist's controller loads it too."""

import pytest

from tests.devices.ranks import DeviceLauncher


@pytest.fixture
def launch(request, scratch):
    """As elsewhere, but the ranks have two simulated devices, "sim:0" and "sim:1"."""
    launcher = DeviceLauncher(scratch, lambda: [request.getfixturevalue("daemon")], {})
    yield launcher
    launcher.close()
