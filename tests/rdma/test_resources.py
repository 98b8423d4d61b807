"""Verbs objects, pinned memory and descriptors, through churn, deaths, forks and limits."""

import gc
import mmap
import os
import subprocess

import numpy as np
import pytest

import ranklink
from tests.tools.daemons import eventually, holdings
from tests.tools.inside import exchange, limit_locked_memory, pattern, raises
from tests.tools.soft_roce import pinned_kib, resources, verbs_objects

MIB = 1 << 20


def test_churn_leaves_no_verbs_object_or_descriptor(launch, flags):
    def cycle(group, number):
        with group.register(pattern(MIB, number), "r") as region:
            channel = group.create_channel(1 - group.rank, f"t{number}", memory=[region])
            exchange(channel, number, 100_000)
            channel.get(back := np.zeros(100_000, np.uint8), channel.remote("r"))
            assert np.array_equal(back, region.array()[:100_000])
            group.barrier()
            channel.destroy()

    def held():
        counts = [len(resources(kind)) for kind in ("qp", "cq", "mr")]
        return counts, holdings(), pinned_kib()

    def rank():
        with ranklink.init() as group:
            group.barrier()
            before = held()
            assert before[0] == [1, 1, 2], "the default channel is RDMA too"
            for number in range(4):
                cycle(group, number)
            eventually(lambda: held() == before)
            group.barrier()
        return "infiniband" in subprocess.getoutput(f"ls -l /proc/{os.getpid()}/fd"), pinned_kib()

    assert launch(rank) == [(False, 0)] * 2


@pytest.mark.parametrize("is_registered", [False, True])
def test_no_registration_outlives_its_mapping(launch, is_registered):
    def rank(group):
        region = group.allocate(MIB, "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        remote, addresses = channel.remote("r"), []
        group.barrier()
        before = pinned_kib()
        for number in range(4):
            with mmap.mmap(-1, MIB) as mapping:
                data = np.frombuffer(mapping, np.uint8)
                data[:] = pattern(MIB, number)
                addresses.append(data.ctypes.data)
                source = group.register(data, "source") if is_registered else None
                channel.put(data, remote, notify=0)
                if source:
                    assert pinned_kib() > before
                    source.close()
                del data, source
                gc.collect()
            assert pinned_kib() == before
            channel.wait(0)
            assert np.array_equal(region.array(), pattern(MIB, number))
            group.barrier()
        return len(set(addresses)) < len(addresses)

    assert launch(rank) == [True, True], "no address was used twice"


def test_a_rank_killed_in_mid_transfer_is_named_and_leaves_nothing(launch, flags, nodes):
    def rank(group):
        region, data = group.allocate(4 * MIB, "r"), np.ones(4 * MIB, np.uint8)
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        remote = channel.remote("r")
        with raises(ranklink.PeerLost, cause="died", ranks=[1]):
            while True:
                works = [call(data, remote, async_op=True) for call in (channel.put, channel.get)]
                works[0].wait()
                flags.set(group.rank)
                works[1].wait()
        region.close()
        return True

    before = verbs_objects()
    job = launch.start(rank)
    job.wait_for(flags, 0, 1)
    job.ranks[1].kill()
    assert job.results() == [True, "killed"]
    eventually(lambda: verbs_objects() == before)


def test_a_fork_harms_neither_the_child_nor_the_parents_transfers(launch):
    def rank(group):
        # One heap block, so the region shares its first and last pages with other data.
        block = np.zeros(100_000, np.uint8)
        before, inside, after = block[:1001], block[1001:-1001], block[-1001:]
        channel = group.create_channel(1 - group.rank, "t", memory=[group.register(inside, "r")])
        remote = channel.remote("r")
        gate, opener = os.pipe()
        if not (child := os.fork()):
            try:
                for step in range(200):
                    before[:] = after[:] = step
                with raises(ranklink.StaleHandle, "fork"):
                    channel.put(b"x", remote)
                os.read(gate, 1)
                os._exit(0 if not inside.any() and after.min() == 199 else 1)
            finally:
                os._exit(2)
        group.barrier()
        for step in range(1, 6):
            # Were these pages shared with the child, this would move them away from the NIC.
            before[:] = after[:] = inside[:] = step
            group.barrier()
            channel.put(pattern(inside.size, step), remote, notify=0)
            channel.wait(0)
            assert np.array_equal(inside, pattern(inside.size, step))
        os.write(opener, b"x")
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        exchange(channel, nbytes=MIB)
        return status, {*before.tolist(), *after.tolist()}

    assert launch(rank) == [(0, {5})] * 2


def test_a_region_past_the_memlock_limit_is_refused_with_the_numbers_and_the_fix(launch):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        group.barrier()
        limit_locked_memory()
        phrases = ("1073741824 bytes", "65536 bytes", f"pid {os.getpid()}", "ulimit -l unlimited")
        region = group.register(np.empty(1 << 30, np.uint8), "r")
        with raises(ranklink.Unavailable, "RLIMIT_MEMLOCK", *phrases):
            channel.update_mem(add=[region])
        with raises(ranklink.Unavailable, "RLIMIT_MEMLOCK", *phrases):
            group.create_channel(1 - group.rank, "t", memory=[region])
        # A message that cannot be registered is copied through the channel's own buffers.
        exchange(channel, nbytes=MIB)
        group.barrier()
        return channel.transport

    assert launch(rank) == ["rdma"] * 2
