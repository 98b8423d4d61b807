import pytest

from tests.devices.ascend.cann import AscendLauncher


@pytest.fixture
def launch(nodes, scratch):
    """The ranks are on two nodes, and each has an Ascend NIC. The daemons choose the transport."""
    launcher = AscendLauncher(scratch, lambda: nodes, {})
    yield launcher
    launcher.close()
