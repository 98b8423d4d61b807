import ctypes
import time

import numpy as np
import pytest

import ranklink
from tests.tools.daemons import eventually
from tests.tools.inside import freeze, pattern, peer_pid, raises, thaw
from tests.tools.patience import SLOWNESS

SIZES = [0, 1, 16, 4096, 1 << 20, (1 << 20) + 1, (9 << 20) + 3]

kinds = pytest.mark.parametrize("kind", ["register", "allocate"])


def make_region(group, kind, nbytes, name="r"):
    if kind == "allocate":
        return group.allocate(nbytes, name)
    return group.register(np.zeros(nbytes, np.uint8), name)


@kinds
@pytest.mark.parametrize("engine", ["cpu", "cpu_ts"])
def test_put_and_get_touch_exactly_their_range(launch, kind, engine):
    def rank(group):
        region = make_region(group, kind, 10 << 20)
        channel = group.create_channel(1 - group.rank, "t", engine=engine, memory=[region])
        remote, expected = channel.remote("r"), np.zeros(region.nbytes, np.uint8)
        for offset, size in enumerate(reversed(SIZES)):
            data, back = pattern(size, size), np.empty(size, np.uint8)
            expected[offset : offset + size] = data
            channel.put(data, remote, offset, notify=63)
            channel.wait(63)
            assert np.array_equal(region.array(), expected)
            channel.get(back, remote, offset)
            assert np.array_equal(back, data)
            group.barrier()
        return remote.nbytes

    assert launch(rank) == [10 << 20] * 2


@kinds
def test_batches_scatter_and_gather(launch, kind):
    def rank(group):
        count, random = 6000, np.random.default_rng(3)
        source = group.register(pattern(count * 64), "source")
        target = make_region(group, kind, count * 64)
        back = group.allocate(count * 64, "back")
        channel = group.create_channel(1 - group.rank, "t", memory=[target])
        here, there = random.permutation(count) * 64, random.permutation(count) * 64
        lengths = random.integers(65, size=count, dtype=np.uint16)
        channel.put_batch(source, channel.remote("r"), [], [], [])
        channel.put_batch(source, channel.remote("r"), here, there, lengths, notify=0)
        channel.wait(0)
        channel.get_batch(back, channel.remote("r"), here, there, lengths, async_op=True).wait()
        scattered, gathered = np.zeros((2, count * 64), np.uint8)
        for a, b, length in zip(here, there, lengths, strict=True):
            scattered[b : b + length] = gathered[a : a + length] = source.array()[a : a + length]
        group.barrier()
        return np.array_equal(target.array(), scattered), np.array_equal(back.array(), gathered)

    assert launch(rank) == [(True, True)] * 2


@kinds
def test_long_copies_and_batches_are_exact_at_odd_offsets(launch, kind, shrink):
    """In shared memory two threads make these, and the first bypasses the cache."""
    size, count = (16 << 20) // shrink + 77, 1000 // shrink

    def rank(group):
        target = make_region(group, kind, size + 9)
        source = group.register(pattern(size), "source")
        channel = group.create_channel(1 - group.rank, "t", memory=[target])
        expected = np.zeros(size + 9, np.uint8)
        expected[3:-6] = source.array()
        channel.put(source.array(), channel.remote("r"), 3)
        starts, lengths = np.arange(count) * 5000, np.arange(count) * 37 % 5000
        channel.put_batch(source, channel.remote("r"), starts, starts[::-1], lengths, notify=0)
        for here, there, length in zip(starts, starts[::-1], lengths, strict=True):
            expected[there : there + length] = source.array()[here : here + length]
        channel.wait(0)
        group.barrier()
        return np.array_equal(target.array(), expected)

    assert launch(rank) == [True, True]


def test_notifies_count_and_follow_their_data(launch):
    def rank(group):
        region = make_region(group, "register", 32 << 20)
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        if group.rank == 0:
            channel.put(np.ones(32 << 20, np.uint8), channel.remote("r"), async_op=True)
            for slot in (5, 2, 5, 5):
                channel.notify(slot, async_op=True)
            return group.barrier()
        for slot in (2, 5, 5, 5):
            channel.wait(slot)
            assert region.array().all()
        with raises(ranklink.Timeout):
            channel.wait(5, timeout=0.02)
        return group.barrier()

    assert launch(rank) == [None, None]


def test_many_puts_and_gets_in_flight(launch, shrink):
    def rank(group):
        count = 10_000 // shrink
        region = make_region(group, "register", count * 8)
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        remote, numbers, back = channel.remote("r"), np.arange(count), np.zeros(count, np.int64)
        for call, array in ((channel.put, numbers), (channel.get, back)):
            works = [call(array[n : n + 1], remote, 8 * n, async_op=True) for n in range(count)]
            for work in works:
                work.wait()
        group.barrier()
        return np.array_equal(back, numbers), np.array_equal(region.array(np.int64), numbers)

    assert launch(rank) == [(True, True)] * 2


def test_puts_land_in_order_and_wake_a_channel_that_nobody_polls(launch, shrink):
    def rank(group):
        region = make_region(group, "register", 1 << 20)
        layers = [np.full(1 << 20, value, np.uint8) for value in range(1, 9)]
        # A new channel switches from frames to direct copies in mid-stream.
        for index in range(30 // shrink):
            channel = group.create_channel(1 - group.rank, "t", reuse_index=index, memory=[region])
            remote = channel.remote("r")
            for layer in layers[:: 1 if index % 2 else 7]:
                channel.put(layer, remote, async_op=True)
            channel.notify(0, async_op=True)
            eventually(channel.wait(0, async_op=True).done)
            assert region.array().min() == 8
            group.barrier()
        return True

    assert launch(rank) == [True, True]


def test_the_target_need_not_run_any_python(launch):
    def rank(group):
        region = make_region(group, "register", 4 << 20)
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        remote = channel.remote("r")
        group.barrier()
        if group.rank == 1:
            # Calls through PyDLL keep the GIL, and this one returns only when the lock is written.
            libc, lock = ctypes.PyDLL(None), ctypes.c_void_p(region.array().ctypes.data)
            libc.pthread_spin_init(lock, 1)
            region.array()[4:8] = region.array()[:4]
            libc.pthread_spin_lock(lock)
            channel.notify(0)
            libc.pthread_spin_lock(lock)
            group.barrier()
            return bool(region.array()[8:].all())
        channel.wait(0)
        time.sleep(0.05)
        unlocked = np.empty(4, np.uint8)
        channel.put(np.ones((4 << 20) - 8, np.uint8), remote, 8)
        channel.get(unlocked, remote, 4)
        channel.put(unlocked, remote)
        return group.barrier()

    assert launch(rank) == [None, True]


def test_an_old_handle_never_reaches_a_new_region_at_the_same_address(launch):
    def rank(group):
        memory = np.zeros(4096, np.uint8)
        region = group.register(memory, "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        old = channel.remote("r")
        channel.put(b"\0", old)
        group.barrier()
        region.close()
        channel.update_mem(add=[group.register(memory, "r")])
        group.barrier()
        new = channel.remote("r")
        for call in (channel.put, channel.get):
            with raises(ranklink.StaleHandle, "withdrawn", cause="stale"):
                call(np.ones(4096, np.uint8), old)
        # As if the daemon's word had not come yet: the target itself must refuse.
        old._end = new._end
        with raises(ranklink.StaleHandle, "withdrawn"):
            channel.put(np.ones(4096, np.uint8), old, notify=1)
        with raises(ranklink.StaleHandle, "withdrawn"):
            channel.get(bytearray(1), old)
        group.barrier()
        unchanged = not memory.any()
        group.barrier()
        channel.put(b"\5", new, notify=0)
        channel.wait(0)
        with raises(ranklink.Timeout):
            channel.wait(1, timeout=0)
        group.barrier()
        return unchanged, int(memory.sum())

    assert launch(rank) == [(True, 5)] * 2


@kinds
@pytest.mark.parametrize("how", ["close", "remove", "destroy"])
def test_no_write_lands_after_a_region_is_taken_back(launch, kind, how, shrink):
    nbytes = (128 << 20) // shrink

    def rank(group):
        region = make_region(group, kind, nbytes)
        channel = group.create_channel(1 - group.rank, "t", memory=[region] * group.rank)
        if group.rank == 0:
            data, remote = np.ones(nbytes, np.uint8), channel.remote("r")
            with raises(ranklink.StaleHandle):
                while True:
                    channel.put(data, remote)
            return group.barrier()
        memory = region.array()
        eventually(lambda: memory[0])
        {
            "close": region.close,
            "remove": lambda: channel.update_mem(remove=[region]),
            "destroy": channel.destroy,
        }[how]()
        memory[::-1] = 0xCA
        group.barrier()
        return int(memory.min())

    assert launch(rank) == [None, 0xCA]


@pytest.mark.parametrize("operation", ["put", "get"])
def test_a_cancelled_transfer_touches_no_buffer_afterwards(launch, operation, shrink):
    nbytes = (128 << 20) // shrink

    def rank(group):
        region = make_region(group, "register", nbytes)
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        mine = np.ones(nbytes, np.uint8)
        if group.rank == 0:
            remote = channel.remote("r")
            with raises(ranklink.Timeout):
                # One may end while its time-out is being explained.
                for _ in range(500):
                    getattr(channel, operation)(mine, remote, timeout=0)
            mine[:] = 0xCA
        group.barrier()
        if group.rank == 1:
            assert region.array().max() <= 1
            mine = region.array()
            mine[::-1] = 0xCA
        with raises(ranklink.Timeout):
            channel.wait(0)
        group.barrier()
        return int(mine.min())

    assert launch(rank) == [0xCA, 0xCA]


@pytest.fixture
def puts_are_frames(path):
    return "tcp" in path


def test_a_frozen_peer_holds_up_a_close_and_the_buffer_stays_alive(launch, puts_are_frames, shrink):
    nbytes = (128 << 20) // shrink

    def rank(group):
        pid = peer_pid(group)
        region = group.allocate(nbytes, "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        if group.rank == 0:
            data, remote = np.ones(nbytes, np.uint8), channel.remote("r")
            # With frames the target does its own writing, so only a reader can hold it up.
            transfer = channel.get if puts_are_frames else channel.put
            with raises(ranklink.StaleHandle):
                while True:
                    transfer(data, remote)
                    channel.notify(0)
            return group.barrier()
        channel.wait(0)
        # Most of the peer's time goes in copying, so it is soon caught in the middle of a copy.
        end, registration = channel._end, region._registration
        while True:
            time.sleep(0.005)
            freeze(pid)
            if not end.native.revoke(registration.token):
                # Near the end of a get, the socket's buffer still takes the rest.
                time.sleep(0.1 * SLOWNESS)
                if not end.native.revoke(registration.token):
                    break
            end.native.grant(registration.token, registration.memory)
            thaw(pid)
        with raises(ranklink.Timeout, "kept alive", cause="frozen", ranks=[0]):
            region.close(timeout=0.2)
        thaw(pid)
        region.close()
        return group.barrier()

    assert launch(rank) == [None, None]


def test_status_says_which_path_large_transfers_take_and_why(launch, path, daemons, flags):
    def rank(group):
        region = make_region(group, "register", 8 << 20)
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        channel.put(pattern(8 << 20), channel.remote("r"), notify=0)
        channel.wait(0)
        flags.set(group.rank)
        flags.wait("seen")
        return np.array_equal(region.array(), pattern(8 << 20))

    def notes():
        status = daemons[0].status()
        (listed,) = (each for each in status["jobs"] if each["name"] == job.name)
        return listed["ranks"][0]["notes"]

    job = launch.start(rank)
    flags.wait(0, 1)
    if path == "shm-ring":
        (note,) = eventually(notes)
        assert "two copies" in note
        assert "process_vm_readv fails: Operation not permitted" in note
    elif path != "shm":
        assert notes() == []
    flags.set("seen")
    assert job.results() == [True, True]
