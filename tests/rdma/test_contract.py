"""The transport contract, over RDMA. Its framing tests do not depend on the transport."""

import pytest

from tests.contract.test_cancellation import *  # noqa: F403
from tests.contract.test_messages import *  # noqa: F403
from tests.contract.test_one_sided import *  # noqa: F403
from tests.contract.test_order import *  # noqa: F403
from tests.contract.test_subgroups import *  # noqa: F403
from tests.tools.ranks import Launcher


@pytest.fixture
def path():
    return "rdma"


@pytest.fixture
def shrink():
    """The smallest size that this leaves, 16 MiB, is twice Soft-RoCE's largest message."""
    return 8


@pytest.fixture
def daemons(nodes):
    return nodes


@pytest.fixture
def launch(nodes, scratch):
    launcher = Launcher(scratch, lambda: nodes, {"RANKLINK_TRANSPORT": "rdma"})
    yield launcher
    launcher.close()
