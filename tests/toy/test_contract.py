"""The transport contract, over the toy transport. Only `make sanitized` builds its native half."""

import pytest

from tests.contract.test_cancellation import *  # noqa: F403
from tests.contract.test_messages import *  # noqa: F403
from tests.contract.test_one_sided import *  # noqa: F403
from tests.contract.test_order import *  # noqa: F403
from tests.contract.test_subgroups import *  # noqa: F403
from tests.tools.daemons import Daemon, free_port
from tests.tools.ranks import Launcher


class ToyLauncher(Launcher):
    def start(self, function, size=2, preload=(), **options):
        return super().start(function, size, preload=(*preload, "tests.toy.library"), **options)


@pytest.fixture
def path():
    return "toy-over-tcp"


@pytest.fixture(scope="session")
def daemons(session_scratch, key_file):
    port, started = free_port(), []
    for number in range(2):
        flags = f"--key-file={key_file}", f"--node-name=node{number}"
        listen = [f"127.0.0.{number + 2}:{port}"]
        daemon = Daemon(session_scratch / f"toy{number}", *flags, listen=listen)
        daemon.command[2] = "tests.toy.daemon"
        started.append(daemon.start())
    yield started
    for daemon in started:
        daemon.stop()


@pytest.fixture
def launch(daemons, scratch):
    launcher = ToyLauncher(scratch, lambda: daemons, {"RANKLINK_TRANSPORT": "toy"})
    yield launcher
    launcher.close()


@pytest.fixture
def shrink(request):
    return request.config.getoption("--shrink")
