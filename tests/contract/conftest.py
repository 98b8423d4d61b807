"""One suite over every way that two ranks can be connected."""

import pytest

from tests.tools.ranks import Launcher

# For each: whether the ranks are on two nodes, and their environment.
PATHS = {
    "shm": (False, {"RANKLINK_TRANSPORT": "shm"}),
    "shm-ring": (False, {"RANKLINK_TRANSPORT": "shm", "TEST_FORBID_PTRACE": "1"}),
    "tcp": (True, {"RANKLINK_TRANSPORT": "tcp"}),
}


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


@pytest.fixture
def launch(request, path, scratch):
    two_nodes, environment = PATHS[path]
    daemons = request.getfixturevalue("nodes") if two_nodes else [request.getfixturevalue("daemon")]
    launcher = Launcher(scratch, lambda: daemons, environment)
    yield launcher
    launcher.close()
