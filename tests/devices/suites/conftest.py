"""Runs other folders' tests with their buffers on the simulated accelerator."""

import os
import zlib
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest

from tests.devices import accelerator
from tests.devices.ranks import DeviceLauncher
from tests.library.collectives.conftest import launch_and_stop_daemon  # noqa: F401

# The ranks whose buffers are on a device.
ENDS = {"all": range(8), "even": range(0, 8, 2), "odd": range(1, 8, 2)}
# A test takes its ends and paths in turn from one of these rings. Of any two neighbours, only one
# has devices at all ranks, and only one uses TCP.
COVERING = [
    ["all shm", "even tcp", "all shm-ring", "odd tcp-rails", "all shm", "odd tcp"],
    ["all tcp", "odd shm", "all tcp-rails", "even shm-ring", "all tcp", "even shm"],
]
# The staged path has PyTorch make its copies, which takes the GIL and allocates memory.
UNFIT = {
    "test_the_target_need_not_run_any_python": ("all", "odd"),
    "test_a_plan_keeps_its_buffers_and_replays_allocate_nothing": tuple(ENDS),
}
# These need more bytes than a channel stages, or than two rails' socket buffers hold.
FULL_SIZE = (
    "test_both_ranks_isend_a_huge_buffer_before_receiving",
    "test_a_frozen_peer_holds_up_a_close_and_the_buffer_stays_alive",
)
# It checks that a plan writes to its scratch, and reductions run on the host.
HOST_SCRATCH = "test_a_plan_replays_messages_and_collectives_with_no_daemon"


def set_up(ranks, but):
    from tests.devices.lending import lend_buffers

    accelerator.install()
    lend_buffers(f"sim:{int(os.environ['RANK']) % 2}", ranks, but=but)


@pytest.fixture(params=ENDS)
def ends(request):
    return request.param


@pytest.fixture
def shrink(request, repeats):
    return 1 if request.node.originalname in FULL_SIZE else repeats(8, 2)


@pytest.fixture
def launcher(request, scratch):
    return DeviceLauncher(scratch, lambda: [request.getfixturevalue("daemon")], {})


@pytest.fixture
def launch(request, launcher, ends):
    but = ["capture"] if request.node.originalname == HOST_SCRATCH else []
    launcher.start = partial(launcher.start, setup=partial(set_up, ENDS[ends], but))
    yield launcher
    launcher.close()


def _given(item):
    is_here = item.path.parent == Path(__file__).parent and hasattr(item, "callspec")
    return item.callspec.params if is_here else {}


def _is_among(given, ways):
    pairs = map(str.split, ways)
    return any(given["ends"] == ends and given.get("path", path) == path for ends, path in pairs)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leaves all but a covering set to `--soak`: each case of a test once, and each test twice."""
    items[:] = [i for i in items if _given(i).get("ends") not in UNFIT.get(i.originalname, ())]
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        if "ends" in (given := _given(item)):
            own = {name: value for name, value in given.items() if name not in ("ends", "path")}
            tests[item.originalname][repr(own)].append(item)
    for name, cases in tests.items():
        first, side = divmod(zlib.crc32(name.encode()), len(COVERING))
        ring = COVERING[side]
        for number, case in enumerate(cases.values()):
            turns = [number] if len(cases) > 1 else [0, 1]
            ways = [ring[(first + turn) % len(ring)] for turn in turns]
            chosen = [item for item in case if _is_among(_given(item), ways)] or case[:1]
            for item in case:
                if item not in chosen:
                    item.add_marker(pytest.mark.soak)
