"""Closing subgroups. tests/contract/test_subgroups.py has what depends on the transport."""

import ctypes
import gc
import sys

import numpy as np
import pytest

import ranklink
from tests.tools.daemons import eventually
from tests.tools.inside import raises

# Python keeps its small objects apart from the C heap.
MIN_BLOCK = 32


class HeapUse(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def bytes_in_use():
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapUse
    heap = mallinfo()
    return heap.allocated + heap.mapped + MIN_BLOCK * sys.getallocatedblocks()


@pytest.mark.parametrize("is_used", [False, True])
def test_closed_subgroups_leave_no_memory_behind(launch, flags, is_used):
    count, at_once = 1000, 50

    def churn(job):
        for _ in range(count // at_once):
            groups, works = [job.new_group([0, 1]) for _ in range(at_once)], []
            for group in groups if is_used else ():
                group.send(b"never received", 1 - job.rank)
                works.append(group.all_reduce(np.ones(1), async_op=True))
            for work in works:
                work.wait()
            for group in groups:
                group.close()

    def rank(job):
        used = []
        for turn in range(3):
            churn(job)
            flags.meet(f"closed-{turn}", job.rank, range(2))
            eventually(lambda: job._member.channels.defaults)
            # A background task holds a subgroup for 0.1 s after its last collective.
            eventually(lambda: not job._member.runtime.background._tasks)
            job.barrier()
            job.barrier()
            used.append(bytes_in_use())
            job.barrier()
        # A leak shows in every turn. A pool grows once, when a rank falls further behind than ever.
        return min(used[1] - used[0], used[2] - used[1]) / count

    assert max(launch(rank)) < 60


def test_a_receive_from_any_source_fails_once_all_others_have_closed(launch, flags):
    def rank(job):
        group = job.new_group(range(3))
        if job.rank == 0:
            assert group.recv(bytearray(1)) == 2
            with raises(ranklink.PeerLost, "has closed group", cause="left"):
                group.recv(bytearray(1))
        elif job.rank == 2:
            flags.wait("closed")
            group.send(b"x", 0)
        group.close()
        flags.set("closed")
        flags.meet("done", job.rank, range(3))

    launch(rank, 3)


def test_a_mismatch_in_a_subgroup_is_not_passed_on_by_a_rank_that_has_gone_on(launch):
    def rank(job):
        if job.rank < 2:
            with raises(ranklink.Mismatch):
                job.new_group([0, 1]).all_reduce(np.ones(1 + job.rank))
        job.barrier()
        if job.rank == 2:
            with raises(ranklink.PeerLost, cause="left", ranks=[0]):
                job.recv(bytearray(1), 0)

    launch(rank, 3)
