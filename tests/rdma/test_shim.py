"""The shim refuses what hardware refuses, and its faults reach the program."""

import errno

import numpy as np

from ranklink import _native
from tests.rdma import shim
from tests.tools.daemons import eventually
from tests.tools.inside import exchange, pattern


def test_infiniband_ports_have_lids_and_a_subnet_prefix(launch):
    def rank():
        return [(p.device, p.is_ethernet, p.lid, len(p.gids)) for p in _native.list_ports()]

    settings = shim.environment(shim.INFINIBAND, shim.only("rxe1"))
    assert launch(rank, 1, **settings) == [[("rxe1", False, 2, 1)]]


def test_a_late_write_completes_before_it_lands(launch, flags):
    def rank(group):
        region = group.allocate(8, "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        remote = channel.remote("r")
        group.barrier()
        if group.rank == 0:
            channel.put(pattern(8), remote)
            flags.set("written")
            flags.wait("landed")
        else:
            flags.wait("written")
            eventually(lambda: np.array_equal(region.array(), pattern(8)))
            flags.set("landed")
        return shim.count("late_writes")

    assert launch(rank, **shim.environment(shim.HNS, late_ms=200)) == [1, 0]


def test_a_chosen_call_fails_once_and_a_failed_completion_loses_the_path(launch):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        exchange(channel)
        shim.fail("ibv_reg_mr", errno.ENOMEM)
        exchange(channel, nbytes=1 << 20)
        before = shim.count("ibv_destroy_qp")
        group.barrier()
        if group.rank == 0:
            shim.fail("completion", shim.RETRY_EXCEEDED)
        exchange(channel)
        eventually(lambda: shim.count("ibv_destroy_qp") > before)
        group.barrier()
        return shim.count("ibv_reg_mr.times"), shim.count("completion.times")

    assert launch(rank, **shim.environment(shim.MLX5, events=1)) == [(0, 0)] * 2
