"""Memory is registered once, and no registration is used after its pages or its key have gone."""

import ctypes
import errno
import mmap
import os
import resource
import struct

import numpy as np
import pytest

import ranklink
from tests.rdma import shim
from tests.tools.daemons import eventually
from tests.tools.inside import exchange, forbid_ptrace, freeze, pattern, peer_pid, raises, thaw

# Past the eager limit, and large enough to be spread over rails.
SIZE = 256 << 10
M_MMAP_THRESHOLD, MAP_FIXED = -3, 0x10
PR_SET_SECCOMP, SECCOMP_MODE_FILTER, SYS_USERFAULTFD = 22, 2, 323


def private(nbytes=SIZE):
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)


def array(buffer):
    # Tensor.numpy() would make the storage fixed.
    if hasattr(buffer, "data_ptr"):
        buffer = (ctypes.c_char * buffer.nbytes).from_address(buffer.data_ptr())
    return np.frombuffer(buffer, np.uint8)


def calls(action):
    before = shim.count("ibv_reg_mr")
    action()
    return shim.count("ibv_reg_mr") - before


def there_and_back(channel, buffer, seed):
    """Each end both sends from its buffer and receives into it, and checks what it got."""
    data = array(buffer)
    for sender in ("server", "client"):
        expected = pattern(data.size, [seed, sender == "server"])
        if channel.role == sender:
            data[:] = expected
            channel.send(buffer)
        else:
            channel.recv(buffer)
            assert np.array_equal(data, expected)


def test_a_repeated_call_registers_nothing_and_a_region_once_for_each_device(launch, cables, over):
    def rank(group):
        peer, region = 1 - group.rank, group.allocate(SIZE, "r")
        first, second = (group.create_channel(peer, tag) for tag in "ab")
        published = [calls(lambda c=c: c.update_mem(add=[region])) for c in (first, second)]
        remote, data, sums = second.remote("r"), pattern(SIZE), np.ones(SIZE, np.int32)
        group.barrier()

        def step():
            there_and_back(first, data, 0)
            second.put(data, remote)
            second.get(data, remote)
            group.all_reduce(sums)

        counts = [calls(step) for _ in range(3)]
        assert set(sums.tolist()) == {8}
        assert shim.count("relaxed_registrations") >= counts[0] + 2
        group.barrier()
        live = shim.count("live_registrations")
        first.update_mem(remove=[region])
        kept = shim.count("live_registrations") - live
        second.put(data, remote)
        group.barrier()
        second.update_mem(remove=[region])
        ended = shim.count("live_registrations") - live
        group.barrier()
        return published, counts[0] > 0, counts[1:], kept, ended

    options = over((cables[1], 1), (cables[2], 1)) | {"RANKLINK_RDMA_RELAXED_ORDERING": 1}
    assert launch(rank, **options, **shim.environment()) == [([2, 0], True, [0, 0], 0, -2)] * 2


def unmapped(_):
    for _ in range(2):
        with private() as mapping:
            yield mapping


def replaced(libc):
    with private() as mapping:
        yield mapping
        address, flags = array(mapping).ctypes.data, mmap.MAP_PRIVATE | mmap.MAP_ANON | MAP_FIXED
        libc.mmap(
            *map(ctypes.c_long, (address, SIZE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0))
        )
        yield mapping


def remapped(_):
    with private(2 * SIZE) as mapping:
        with memoryview(mapping)[SIZE:] as half:
            yield half
        # Growing fails if watching the half has split the mapping.
        for size in (SIZE, 2 * SIZE, 64 * SIZE):
            mapping.resize(size)
        with memoryview(mapping)[SIZE : 2 * SIZE] as half:
            yield half


def advised_away(_):
    with private() as mapping:
        yield mapping
        mapping.madvise(mmap.MADV_DONTNEED, SIZE // 2, mmap.PAGESIZE)
        yield mapping


def truncated(_):
    with os.fdopen(os.memfd_create("test"), "wb") as file:
        file.truncate(SIZE)
        with mmap.mmap(file.fileno(), SIZE) as mapping:
            yield mapping
            file.truncate(0)
            file.truncate(SIZE)
            yield mapping


def freed(_):
    for _ in range(2):
        yield np.zeros(SIZE, np.uint8)


def resized_array(_):
    yield (data := np.zeros(SIZE, np.uint8))
    for size in (1, SIZE):
        data.resize(size, refcheck=False)
    yield data


def resized_bytearray(_):
    yield (data := bytearray(SIZE))
    data.clear()
    data.extend(bytes(SIZE))
    yield data


def resized_storage(_):
    import torch

    yield (tensor := torch.zeros(SIZE, dtype=torch.uint8))
    for size in (0, SIZE):
        tensor.untyped_storage().resize_(size)
    yield tensor


WITHOUT_TORCH = (
    *(unmapped, replaced, remapped, advised_away, truncated),
    *(freed, resized_array, resized_bytearray),
)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(WITHOUT_TORCH, id="python"),
        pytest.param([resized_storage], id="torch", marks=pytest.mark.soak),
    ],
)
def test_a_buffer_with_new_pages_is_registered_again(launch, changes):
    def rank(group):
        channel, libc = group.create_channel(1 - group.rank, "t"), ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, SIZE // 2)
        for change in changes:
            seed = 0
            for buffer in change(libc):
                there_and_back(channel, buffer, seed := seed + 1)
                del buffer
        return True

    assert launch(rank, **shim.environment()) == [True, True]


def test_overlapping_buffers_survive_random_changes_and_an_unmapping_unlocks_them(launch):
    def rank(group):
        channel, random = group.create_channel(1 - group.rank, "t"), np.random.default_rng(7)
        group.barrier()
        before = shim.count("locked_bytes")
        with private(SIZE) as mapping:
            for step in range(24):
                start, size = random.integers(4) * 30_000, random.integers(7, 11) * 10_000
                there_and_back(channel, memoryview(mapping)[start : start + size], step)
                if step % 3 == 0:
                    page = int(random.integers(SIZE // mmap.PAGESIZE)) * mmap.PAGESIZE
                    mapping.madvise(mmap.MADV_DONTNEED, page, mmap.PAGESIZE)
            assert shim.count("locked_bytes") > before
        eventually(lambda: shim.count("locked_bytes") == before)
        group.barrier()

    launch(rank, **shim.environment())


def test_the_cache_takes_half_of_the_memlock_limit_and_gives_way_to_a_region(launch):
    def rank():
        forbid_ptrace()  # It drops CAP_IPC_LOCK, and the right to a full userfaultfd.
        with ranklink.init() as group:
            channel = group.create_channel(1 - group.rank, "t")
            group.barrier()
            before = shim.count("locked_bytes")
            limit = 2 * before + 8 * SIZE
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
            region = group.allocate(SIZE, "r")
            channel.update_mem(add=[region])
            remote, count = channel.remote("r"), limit // 2 // SIZE
            buffers = [private() for _ in range(count + 2)]
            for buffer in buffers:
                channel.get(buffer, remote)
            assert shim.count("locked_bytes") - before == (1 + count) * SIZE
            assert calls(lambda: channel.get(buffers[2], remote)) == 0
            assert calls(lambda: channel.get(buffers[0], remote)) == 1
            assert calls(lambda: channel.get(buffers[2], remote)) == 0
            channel.update_mem(add=[group.allocate(limit // 2, "large")])
            group.barrier()

    launch(rank, **shim.environment())


def deny_userfaultfd():
    """As Docker's default seccomp profile does."""
    load_call, jump_if, finish, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    rules = [
        (load_call, 0, 0, 0),
        (jump_if, 0, 1, SYS_USERFAULTFD),
        (finish, 0, 0, fail | errno.EPERM),
        (finish, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    assert ctypes.CDLL(None).prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program) == 0


def test_without_userfaultfd_only_a_regions_memory_stays_registered(launch):
    def rank():
        deny_userfaultfd()
        with ranklink.init() as group:
            channel = group.create_channel(1 - group.rank, "t")
            group.barrier()
            before, mapping = shim.count("live_registrations"), private()
            plain = [calls(lambda: there_and_back(channel, mapping, 0)) for _ in range(2)]
            with group.register(mapping, "r"):
                kept = [calls(lambda: there_and_back(channel, mapping, 1)) for _ in range(2)]
            left = shim.count("live_registrations") - before
            group.barrier()
            return plain, kept, left

    assert launch(rank, **shim.environment()) == [([2, 2], [2, 0], 0)] * 2


def test_a_fork_empties_the_cache_so_that_the_child_has_every_buffer(launch):
    def rank(group):
        channel, data = group.create_channel(1 - group.rank, "t"), np.zeros(SIZE, np.uint8)
        channel.update_mem(add=[group.register(private(), "whole-pages")])
        there_and_back(channel, data, 0)
        total = data.sum()
        if not (child := os.fork()):
            os._exit(int(data.sum() != total))
        again = calls(lambda: there_and_back(channel, data, 1))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), again

    assert launch(rank, **shim.environment(fork_safe=1)) == [(0, 2)] * 2


def test_a_frozen_peer_cannot_read_a_buffer_that_a_failed_collective_gave_back(launch, flags):
    def rank(group):
        pid, data = peer_pid(group), np.full(SIZE, 1, np.uint8)
        pair = group.new_group([0, 1])
        pair.broadcast(data, 0)
        if group.rank == 1:
            work = pair.broadcast(data, 0, async_op=True)
            flags.set("posted")
            with raises(ranklink.Error):
                work.wait()
            group.barrier()
            return data.max()
        flags.wait("posted")
        freeze(pid)
        with raises(ranklink.Timeout):
            pair.broadcast(data, 0, timeout=0.1)
        data[:] = 2
        thaw(pid)
        group.barrier()
        return None

    assert launch(rank)[1] == 1


def test_no_write_lands_through_a_broken_channel_while_another_has_the_key(launch, flags):
    def rank(group):
        pid, region = peer_pid(group), group.allocate(8, "r")
        broken, sound = (group.create_channel(1 - group.rank, tag, memory=[region]) for tag in "ab")
        sound.remote("r")
        exchange(broken)
        if group.rank == 1:
            broken.put(b"too late", broken.remote("r"))
            flags.set("put")
            flags.wait("thawed")
            # This lets the shim's late write go.
            with raises(ranklink.Error):
                broken.notify(0)
                broken.wait(0)
            broken.destroy()
            sound.notify(0)
            return shim.count("late_writes")
        flags.wait("put")
        freeze(pid)
        with raises(ranklink.Timeout):
            broken.send(pattern(SIZE), timeout=0.1)
        thaw(pid)
        flags.set("thawed")
        sound.wait(0)
        return bytes(region.array())

    assert launch(rank, **shim.environment(late_ms=600_000)) == [bytes(8), 1]
