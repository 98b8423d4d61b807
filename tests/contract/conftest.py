"""One suite over every way that two ranks can be connected."""

import pytest

from tests.tools.rail_tables import loopback_rails, write_table
from tests.tools.ranks import Launcher

# For each: whether the ranks are on two nodes, and their environment.
PATHS = {
    "shm": (False, {"RANKLINK_TRANSPORT": "shm"}),
    "shm-ring": (False, {"RANKLINK_TRANSPORT": "shm", "TEST_FORBID_PTRACE": "1"}),
    "tcp": (True, {"RANKLINK_TRANSPORT": "tcp"}),
    "tcp-rails": (True, {"RANKLINK_TRANSPORT": "tcp"}),
    "tcp-encrypted": (True, {"RANKLINK_TRANSPORT": "tcp", "RANKLINK_ENCRYPT": "1"}),
}


@pytest.fixture(params=PATHS)
def path(request):
    return request.param


class RailsLauncher(Launcher):
    """Gives each job a table with two links of unequal width."""

    def start(self, function, size=2, **options):
        table = self._directory / f"table{size}.json"
        ranks = [loopback_rails(rank * 2 // size) for rank in range(size)]
        write_table(table, ranks)
        return super().start(function, size, RANK_TABLE_FILE=table, **options)


@pytest.fixture
def daemons(request, path):
    if not PATHS[path][0]:
        return [request.getfixturevalue("daemon")]
    return request.getfixturevalue("rail_nodes" if path == "tcp-rails" else "nodes")


@pytest.fixture
def launch(path, daemons, scratch):
    _, environment = PATHS[path]
    kind = RailsLauncher if path == "tcp-rails" else Launcher
    launcher = kind(scratch, lambda: daemons, environment)
    yield launcher
    launcher.close()


@pytest.fixture
def shrink(request):
    return request.config.getoption("--shrink")
