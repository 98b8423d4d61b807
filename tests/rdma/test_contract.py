"""The transport contract, over RDMA. Its framing tests do not depend on the transport.

conftest.py runs each test under one of the shim's profiles, or with --soak under all.
"""

import pytest

from tests.contract.test_cancellation import *  # noqa: F403
from tests.contract.test_messages import *  # noqa: F403
from tests.contract.test_one_sided import *  # noqa: F403
from tests.contract.test_order import *  # noqa: F403
from tests.contract.test_subgroups import *  # noqa: F403
from tests.rdma.profiles import PROFILES
from tests.tools.rail_tables import write_table
from tests.tools.ranks import Launcher


class TwoRailsLauncher(Launcher):
    def __init__(self, cables, *arguments):
        super().__init__(*arguments)
        self._cables = cables

    def start(self, function, size=2, **options):
        nodes = (rank * 2 // size for rank in range(size))
        ranks = [(node, [(cable.addresses[node], 1) for cable in self._cables]) for node in nodes]
        table = write_table(self._directory / f"table{size}.json", ranks)
        return super().start(function, size, RANK_TABLE_FILE=table, **options)


@pytest.fixture(params=PROFILES)
def profile(request):
    return PROFILES[request.param]


@pytest.fixture
def path():
    return "rdma"


@pytest.fixture
def shrink():
    """The smallest size that this leaves, 16 MiB, is twice Soft-RoCE's largest message."""
    return 8


@pytest.fixture
def daemons(request, profile):
    return request.getfixturevalue(profile.nodes)


@pytest.fixture
def launch(request, profile, daemons, scratch):
    arguments = scratch, lambda: daemons, {"RANKLINK_TRANSPORT": "rdma", **profile.environment}
    if profile.nodes == "rail_nodes":
        launcher = TwoRailsLauncher(request.getfixturevalue("cables")[1:], *arguments)
    else:
        launcher = Launcher(*arguments)
    yield launcher
    launcher.close()
