"""The transport contract and the collectives, on device buffers and the stand-in's NICs."""

import os
from functools import partial

import numpy as np
import pytest

from tests.contract.test_cancellation import *  # noqa: F403
from tests.contract.test_messages import *  # noqa: F403
from tests.contract.test_one_sided import *  # noqa: F403
from tests.contract.test_order import *  # noqa: F403
from tests.contract.test_subgroups import *  # noqa: F403
from tests.devices.ascend import cann
from tests.devices.suites.conftest import ENDS, HOST_SCRATCH
from tests.library.collectives.conftest import launch_and_stop_daemon  # noqa: F401
from tests.library.collectives.test_plans import *  # noqa: F403
from tests.library.collectives.test_results import *  # noqa: F403

# It is about shared memory.
del test_a_plan_keeps_its_buffers_and_replays_allocate_nothing  # noqa: F821


def set_up(ranks, but):
    from tests.devices.lending import lend_buffers

    cann.set_up()
    lend_buffers(cann.device_of(int(os.environ["RANK"])), ranks, but=but)


@pytest.fixture
def path():
    return "ascend"


@pytest.fixture
def daemons(nodes):
    return nodes


@pytest.fixture
def shrink(request):
    # This one's limit on memory shrinks too, but a channel needs as much for any size.
    return 1 if "huge_buffer" in request.node.name else 8


@pytest.fixture(params=["all", *(pytest.param(e, marks=pytest.mark.soak) for e in ("even", "odd"))])
def launch(request, launch):
    but = ["capture"] if request.node.originalname == HOST_SCRATCH else []
    setup = partial(set_up, ENDS[request.param], but)
    launch.start = partial(launch.start, setup=setup, RANKLINK_TRANSPORT="ascend")
    return launch


def test_the_buffers_of_these_tests_cross_the_nic(launch):
    def rank(group):
        (group.recv if group.rank else group.send)(np.ones(1 << 20, np.uint8), 1 - group.rank)
        is_registered = cann.count("registered_device_bytes") > 0
        group.barrier()
        return cann.nic_bytes(), is_registered

    (_, at_sender), (moved, at_receiver) = launch(rank)
    assert moved == 1 << 20
    assert at_sender or at_receiver
