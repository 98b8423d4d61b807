"""The transport contract, on device buffers."""

import pytest

from tests.contract.conftest import PATHS, RailsLauncher, daemons, path  # noqa: F401
from tests.contract.test_cancellation import *  # noqa: F403
from tests.contract.test_messages import *  # noqa: F403
from tests.contract.test_one_sided import *  # noqa: F403
from tests.contract.test_order import *  # noqa: F403
from tests.contract.test_subgroups import *  # noqa: F403
from tests.devices.ranks import DeviceLauncher


class DeviceRailsLauncher(DeviceLauncher, RailsLauncher):
    pass


@pytest.fixture
def launcher(path, daemons, scratch):  # noqa: F811
    kind = DeviceRailsLauncher if path == "tcp-rails" else DeviceLauncher
    return kind(scratch, lambda: daemons, PATHS[path][1])


@pytest.fixture
def puts_are_frames(path, ends):  # noqa: F811
    return "tcp" in path or ends != "odd"
