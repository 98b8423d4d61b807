import os
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
import pytest

from ranklink.cli.keygen import write_key
from tests.tools import forks
from tests.tools.daemons import Daemon, eventually, free_port
from tests.tools.patience import SLOWNESS
from tests.tools.ranks import Flags, Launcher

# Hypothesis then takes its seeded profile, and only the tests that use it pay for its import.
os.environ["CI"] = "true"

_INHERITED = (
    "RANK",
    "WORLD_SIZE",
    "MASTER_",
    "HCCL_",
    "NCCL_IB_",
    "NCCL_SOCKET_",
    "SLURM_",
    "OMPI_COMM",
    "PMI_",
    "TORCHELASTIC_",
)


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="repeat the scenarios in full")
    parser.addoption(
        "--shrink", type=int, default=1, help="divide the contract's huge sizes and counts"
    )


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would every process that a test interrupts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in [name for name in os.environ if name.startswith(_INHERITED)]:
        del os.environ[name]
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--soak"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("soak")])
        items[:] = [item for item in items if not item.get_closest_marker("soak")]
    for item in items:
        marker = item.get_closest_marker("timeout")
        limit = (
            marker.args[0] if marker else config.getoption("timeout") or config.getini("timeout")
        )
        item.add_marker(pytest.mark.timeout(float(limit) * SLOWNESS), append=False)


def pytest_unconfigure():
    forks.stop_servers()


@pytest.fixture
def repeats(request):
    """Chooses between a quick count and the full one."""
    return lambda quick, full: full if request.config.getoption("--soak") else quick


def _short_directory():
    # pytest's own paths are too long for Unix sockets.
    directory = Path(tempfile.mkdtemp(prefix="rl", dir="/tmp"))
    yield directory
    shutil.rmtree(directory)


scratch = pytest.fixture(_short_directory, name="scratch")
session_scratch = pytest.fixture(_short_directory, name="session_scratch", scope="session")


@pytest.fixture(scope="session")
def key_file(session_scratch):
    write_key(session_scratch / "key")
    return session_scratch / "key"


@pytest.fixture(scope="session")
def daemon(session_scratch):
    """Shared by every test that does not disturb it."""
    shared = Daemon(session_scratch / "shared").start()
    yield shared
    shared.stop()


def _start_nodes(make, key_file, count, *flags, subnets=1):
    port = free_port()
    nodes = [
        make(
            f"--key-file={key_file}",
            f"--node-name=node{n}",
            *flags,
            listen=[f"127.0.{subnet}.{n + 2}:{port}" for subnet in range(subnets)],
        )
        for n in range(count)
    ]
    return [node.wait_ready() for node in [node.start(wait=False) for node in nodes]]


def _shared_nodes(session_scratch, key_file, names, subnets):
    names = iter(names)
    shared = _start_nodes(
        lambda *flags, listen: Daemon(session_scratch / next(names), *flags, listen=listen),
        key_file,
        2,
        subnets=subnets,
    )
    yield shared
    for node in shared:
        node.stop()


@pytest.fixture(scope="session")
def nodes(session_scratch, key_file):
    """Two shared daemons that can link to each other."""
    yield from _shared_nodes(session_scratch, key_file, "ab", 1)


@pytest.fixture(scope="session")
def rail_nodes(session_scratch, key_file):
    """The same, and node n also serves 127.0.1.{n + 2} and 127.0.2.{n + 2}."""
    yield from _shared_nodes(session_scratch, key_file, "cd", 3)


@pytest.fixture
def make_daemon(scratch):
    """Makes daemons of the test's own, not started yet."""
    made = []

    def make(*flags, **options):
        made.append(Daemon(scratch / f"node{len(made)}", *flags, **options))
        return made[-1]

    yield make
    # One that fails its checks must not leave the others running.
    with ExitStack() as stack:
        for each in made:
            if each.process:
                stack.callback(each.stop)


@pytest.fixture
def start_nodes(make_daemon, key_file):
    return partial(_start_nodes, make_daemon, key_file)


@pytest.fixture
def launch(request, scratch):
    launcher = Launcher(scratch, lambda: [request.getfixturevalue("daemon")], {})
    yield launcher
    launcher.close()


@pytest.fixture
def flags(scratch):
    return Flags(scratch)


@pytest.fixture
def private(scratch):
    """The environment of a user who has only a private daemon, which is stopped afterwards."""
    yield {"XDG_RUNTIME_DIR": str(scratch)}
    lock = scratch / "ranklink/lock"
    if lock.exists() and psutil.pid_exists(pid := int(lock.read_text())):
        process = psutil.Process(pid)
        process.terminate()
        eventually(lambda: not (scratch / "ranklink/api.sock").exists())


@pytest.fixture(autouse=True)
def no_process_is_left(session_scratch):
    yield
    left = [
        child
        for child in psutil.Process().children(recursive=True)
        if child.status() == "zombie"
        or not (forks.is_server(child) or f"{session_scratch}/" in _run_dir_flag(child))
    ]
    assert not left


def _run_dir_flag(process):
    return next((flag for flag in forks.arguments_of(process) if flag.startswith("--run-dir=")), "")
