"""Queues that fit the NIC's limits, keep writes in order, and are shared by many peers."""

import numpy as np
import psutil
import pytest

from ranklink import _native
from tests.rdma import shim
from tests.tools.inside import exchange, pattern
from tests.tools.mixed_traffic import MixedTraffic
from tests.tools.rail_tables import note_of
from tests.tools.soft_roce import pinned_kib

SMALLEST = shim.on(
    max_inline=0, max_qp_wr=8, max_sge=1, max_cqe=32, max_qp_rd_atom=1, max_qp_init_rd_atom=1
)
LIMITS = {
    "no shared receives": SMALLEST | shim.on(max_srq=0),
    "few shared receives": SMALLEST | shim.on(max_srq_wr=4, max_srq_sge=1),
    "refused shared receives": shim.failing("ibv_create_srq", times=shim.ALWAYS),
    "clamped inline": shim.on(max_inline=16, clamps_inline=1),
    "no reads": shim.on("rxe1", max_qp_rd_atom=0, max_qp_init_rd_atom=0),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.soak] if n else []) for n, name in enumerate(LIMITS)],
)
def test_traffic_keeps_to_the_nics_limits(launch, flags, nodes, name):
    settings = shim.environment(LIMITS[name])
    traffic = MixedTraffic(launch, flags, **settings, RANKLINK_RDMA_QUEUE_PAIRS=2)
    ends = [end for node in nodes for end in node.channels() if end["job"] == traffic.job.name]
    assert {(end["transport"], end["note"]) for end in ends} == {("rdma", "")}
    traffic.finish()


@pytest.mark.soak
def test_a_nic_with_too_small_a_queue_is_passed_over_with_the_reason(launch):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        exchange(channel)
        group.barrier()
        return channel.transport, "max_qp_wr" in note_of(channel)

    assert launch(rank, **shim.environment(max_qp_wr=4)) == [("tcp", True)] * 2


@pytest.mark.parametrize("late", ["rxe4", pytest.param("rxe2", marks=pytest.mark.soak)])
def test_nothing_overtakes_a_put_on_a_late_rail(launch, cables, over, late):
    def rank(group):
        size = 300_000
        region = group.allocate(size, "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        remote = channel.remote("r")
        exchange(channel)
        if group.rank == 0:
            # The first rail takes the small put, and the second takes the same bytes of the next.
            channel.put(pattern(8, 1), remote, size - 8)
            channel.put(pattern(size), remote, notify=0)
        else:
            channel.wait(0)
            assert np.array_equal(region.array(), pattern(size))
        group.barrier()
        return shim.count("late_writes")

    settings = shim.environment(shim.on(late, late_ms=60_000))
    assert launch(rank, **over((cables[1], 1), (cables[2], 1)), **settings)[0] > 0


def test_channels_share_a_nics_buffers_and_a_stalled_one_holds_up_no_other(launch, flags):
    def rank(group):
        group.barrier()
        before = pinned_kib()
        channels = [group.create_channel(1 - group.rank, f"t{n}") for n in range(3)]
        assert pinned_kib() - before == 4 * len(channels)
        # Nothing receives these until the last channel has been used.
        works = [each.send(pattern(60_000), async_op=True) for each in channels[:2] * 3]
        exchange(channels[2], nbytes=60_000)
        for each in channels[:2] * 3:
            each.recv(inbox := np.zeros(60_000, np.uint8))
            assert np.array_equal(inbox, pattern(60_000))
        for work in works:
            work.wait()
        group.barrier()

    launch(rank, **shim.environment(max_srq_wr=8))


@pytest.mark.parametrize(
    ("peers", "has_shared_receives"),
    [(140, True), *(pytest.param(1000, has, marks=pytest.mark.soak) for has in (True, False))],
)
def test_a_thousand_peers_lock_under_64_mib(launch, peers, has_shared_receives):
    def used_kib():
        # A hardware NIC's queues are locked memory too. Soft-RoCE's are mapped from the kernel.
        maps = psutil.Process().memory_maps()
        return np.array([pinned_kib(), sum(m.size for m in maps if "uverbs" in m.path) >> 10])

    def rank():
        settings = _native.PathSettings("rxe0", 1, 1, 1, 0, 0, 18, 6)
        # A NIC's first paths have deeper queues.
        paths = [_native.RdmaPath(settings) for _ in range(20)]
        first = used_kib()
        paths += [_native.RdmaPath(settings) for _ in range(peers - 20)]
        return first + (used_kib() - first) * (1000 - 20) / (peers - 20)

    settings = {} if has_shared_receives else shim.environment(max_srq=0)
    ((buffers, queues),) = launch(rank, 1, **settings)
    print(f"1,000 paths: {buffers / 1024:.1f} MiB of buffers, {queues / 1024:.1f} MiB of queues")
    assert 0 < buffers + (queues if has_shared_receives else 0) < 64 << 10
