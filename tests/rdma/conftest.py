"""These tests run inside tests/tools/rdma-vm. `make test-rdma` boots it once for all of them."""

import os
import zlib
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.rdma import shim
from tests.rdma.profiles import PROFILES
from tests.tools import forks
from tests.tools.daemons import Daemon, free_port
from tests.tools.rail_tables import write_table
from tests.tools.ranks import PRELOAD, Launcher
from tests.tools.soft_roce import Cable, Router

if IS_GUEST := Path("/run/rdma-vm").exists():
    os.environ["LD_PRELOAD"] = str(shim.LIBRARY)
    forks.preload_for_all(
        *PRELOAD, "ranklink.cli.main", "ranklinkd.main", "tests.tools.soft_roce", shim.__name__
    )

# A rank table would bring 7 retries, which Soft-RoCE takes as for ever. Our variables beat these.
_RETRIES = {"NCCL_IB_TIMEOUT": 18, "NCCL_IB_RETRY_CNT": 6}


def pytest_collection_modifyitems(config, items):
    profiled = [item for item in items if "profile" in item.fixturenames]
    for item in profiled:
        if config.getoption("--soak") or item.callspec.params["profile"] != _usual_profile(item):
            item.add_marker(pytest.mark.soak)
    # Even idle daemons are dear here, so the second pair starts as late as it can.
    late = {i for i in profiled if PROFILES[i.callspec.params["profile"]].nodes == "rail_nodes"}
    items.sort(key=lambda item: "rail_nodes" in item.fixturenames or item in late)


def _usual_profile(item):
    """It stays the same when other tests come and go."""
    others = sorted(set(item.callspec.id.split("-")) - set(PROFILES))
    return list(PROFILES)[zlib.crc32(f"{item.originalname}{others}".encode()) % len(PROFILES)]


def pytest_runtest_setup():
    # The tests make and break interfaces, which is safe only in the guest.
    assert IS_GUEST, "run these tests with `make test-rdma`"


@pytest.fixture(scope="session")
def cables():
    """Node n has end n of each. Cable 0 is the guest's own."""
    return [Cable(0), Cable(1).lay(), Cable(2).lay(gid_indexes=(5, 7))]


@pytest.fixture(scope="session")
def lopsided_cable(cables):
    """Only its end 0 has an RDMA device."""
    return Cable(3).lay(gid_indexes=(1, None))


def _nodes(directory, key_file, cables, start=lambda node, _: node.start(wait=False)):
    port = free_port()
    with ExitStack() as stack:
        made = [
            Daemon(
                directory / f"roce{len(cables)}-{n}",
                f"--key-file={key_file}",
                f"--node-name=node{n}",
                listen=[f"{cable.addresses[n]}:{port}" for cable in cables],
            )
            for n in (0, 1)
        ]
        for number, node in enumerate(made):
            stack.callback(start(node, number).stop)
        yield [node.wait_ready() for node in made]


@pytest.fixture(scope="session")
def nodes(session_scratch, key_file):
    """Two shared daemons: 192.0.2.1 on rxe0, and 192.0.2.2 on rxe1."""
    yield from _nodes(session_scratch, key_file, [Cable(0)])


@pytest.fixture(scope="session")
def rail_nodes(session_scratch, key_file, cables, lopsided_cable):
    """Two shared daemons that serve their end of every cable."""
    yield from _nodes(session_scratch, key_file, [*cables, lopsided_cable])


@pytest.fixture(scope="session")
def infiniband_nodes(session_scratch, key_file):
    """Two shared daemons, to which the shim shows one InfiniBand port each: rxe0's and rxe1's."""

    def start(node, number):
        node.command.append("--rdma-devices=rxe")
        with shim.applied(shim.INFINIBAND, shim.only(f"rxe{number}")):
            return node.start(wait=False)

    (directory := session_scratch / "ib").mkdir()
    yield from _nodes(directory, key_file, [Cable(0)], start)


@pytest.fixture(scope="module")
def router():
    with Router().laid() as laid:
        yield laid


@pytest.fixture(scope="module")
def routed_nodes(session_scratch, key_file, router):
    """Two daemons that meet over cable 0, but leave its devices out, and are behind the router."""

    def start(node, _):
        node.command.append("--rdma-devices=^=rxe0,rxe1")
        return node.start(wait=False)

    (directory := session_scratch / "routed").mkdir()
    yield from _nodes(directory, key_file, [Cable(0), router], start)


@pytest.fixture
def launch(request, scratch):
    """Ranks run on `nodes`, unless `on` gives other daemons."""
    launcher = Launcher(scratch, lambda: request.getfixturevalue("nodes"), _RETRIES)
    yield launcher
    launcher.close()


@pytest.fixture
def over(rail_nodes, scratch):
    """The options that launch two ranks over these rails, each a cable and its width."""

    def options(*rails):
        ranks = [(n, [(cable.addresses[n], width) for cable, width in rails]) for n in (0, 1)]
        return {"on": rail_nodes, "RANK_TABLE_FILE": write_table(scratch / "table.json", ranks)}

    return options
