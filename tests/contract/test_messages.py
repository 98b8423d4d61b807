import gc
import threading
import weakref

import numpy as np
import pytest

import ranklink
from tests.tools.daemons import eventually
from tests.tools.inside import die, pattern, raises, resident_mib

# Round every boundary: a ring's slot and record, the eager limits, a frame and a direct copy.
SIZES = [0, 1, 16, 17, 4096, 32728, 65536, 65537, 262144, 262145, 1 << 20, (9 << 20) + 3]


@pytest.mark.parametrize("engine", ["cpu", "cpu_ts"])
def test_every_size_arrives_whole_and_in_order(launch, path, engine):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t", engine=engine)
        for sender in (0, 1):
            for size in SIZES:
                if group.rank == sender:
                    channel.send(pattern(size, size))
                else:
                    guarded = np.full(size + 2, 7, np.uint8)
                    channel.recv(guarded[1:-1])
                    assert np.array_equal(guarded[1:-1], pattern(size, size))
                    assert guarded[0] == guarded[-1] == 7
        return channel.transport

    assert launch(rank) == [path.split("-")[0]] * 2


def test_a_random_mix_is_matched_by_tag_and_order(launch):
    def rank(group):
        peer, random = 1 - group.rank, np.random.default_rng(5)
        messages = [(int(random.integers(4)), int(random.choice(SIZES[:-1]))) for _ in range(300)]
        sends = [group.isend(pattern(size, n), peer, tag) for n, (tag, size) in enumerate(messages)]
        # Tags are taken in another order than they were sent, each in its own order.
        for n, (tag, size) in sorted(enumerate(messages), key=lambda entry: -entry[1][0]):
            inbox = np.empty(size, np.uint8)
            assert group.recv(inbox, None if n % 2 else peer, tag) == peer
            assert np.array_equal(inbox, pattern(size, n))
        return [work.wait() for work in sends].count(None)

    assert launch(rank) == [300, 300]


def test_both_ranks_isend_a_huge_buffer_before_receiving(launch, shrink, repeats):
    count = repeats(1 << 25, 1 << 27) // shrink

    def rank(group):
        peer = 1 - group.rank
        mine, theirs = np.full(count, group.rank + 1, np.int64), np.ones(count, np.int64) - 1
        # A NIC's first channel makes the buffers that all share. The default channel is still new.
        group.create_channel(peer, "first")
        before = resident_mib()
        sending = group.isend(mine, peer)
        group.barrier()
        group.recv(theirs, peer)
        sending.wait()
        assert resident_mib() - before < 64 / shrink
        return int(theirs.min()), int(theirs.max())

    assert launch(rank) == [(2, 2), (1, 1)]


def test_unmatched_messages_take_bounded_memory(launch, shrink):
    count, size = 10_000 // shrink, 60_000

    def rank(group):
        group.barrier()
        data = np.ones(size, np.uint8)
        if group.rank == 0:
            works = [group.isend(data, 1) for _ in range(count)]
            group.barrier()
            return all(work.wait() is None for work in works)
        before = resident_mib()
        group.barrier()
        assert resident_mib() - before < 32
        return all(group.recv(data, 0) == 0 for _ in range(count))

    assert launch(rank) == [True, True]


def test_small_sends_keep_flowing_past_the_window(launch, shrink):
    # The window holds about 8,000 of them.
    count = max(50_000 // shrink, 10_000)

    def rank(group):
        number = np.zeros(1, np.int64)
        for expected in range(count):
            if group.rank == 0:
                number[0] = expected
                group.send(number, 1)
            else:
                group.recv(number, 0)
                assert number[0] == expected
        return int(number[0])

    assert launch(rank) == [count - 1] * 2


@pytest.mark.parametrize(
    ("sent", "received", "phrases"),
    [
        ((6, "float32"), (4, "float32"), ["size", "24 bytes", "16 bytes"]),
        ((1 << 20, "int32"), (1 << 20, "float32"), ["dtype", "int32", "float32"]),
        ((4, ">f4"), (4, ">i4"), ["dtype", "opaque32"]),
        ((0, "uint8"), (1, "uint8"), ["size", "0 bytes", "1 bytes"]),
    ],
)
def test_a_mismatch_breaks_the_channel_at_both_ends(launch, sent, received, phrases):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        inbox = np.zeros(*received)
        with raises(
            ranklink.Mismatch, *phrases, "rank 0", "rank 1", cause="mismatch", ranks=[0, 1]
        ):
            if group.rank == 0:
                channel.send(np.ones(*sent))
                channel.wait(0)
            else:
                channel.recv(inbox)
        with raises(ranklink.Mismatch, *phrases):
            channel.notify(0)
        group.barrier()
        return bool(inbox.any())

    assert launch(rank) == [False, False]


def test_an_unmatched_receive_and_a_wait_can_be_retried(launch):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        inbox = np.zeros(3)
        if group.rank == 1:
            work = group.irecv(np.zeros(1 << 20), 0, tag=1)
            for call in (
                lambda: group.recv(inbox, 0, timeout=0.05),
                lambda: channel.recv(inbox, timeout=0),
                lambda: channel.wait(3, timeout=0.05),
                lambda: work.wait(0.05),
            ):
                with raises(ranklink.Timeout, ranks=[0], cause="not_calling"):
                    call()
            assert not work.done()
        group.barrier()
        if group.rank == 0:
            group.send(np.ones(3), 1)
            channel.send(np.full(3, 2.0))
            channel.notify(3)
            return group.send(np.zeros(1 << 20), 1, tag=1)
        group.recv(inbox, 0)
        first = inbox.sum()
        channel.recv(inbox)
        channel.wait(3)
        return first, inbox.sum(), work.wait(), work.done()

    assert launch(rank) == [None, (3, 6, 0, True)]


def test_a_started_send_that_times_out_breaks_its_channel(launch):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        big = np.zeros(1 << 20)
        if group.rank == 0:
            with raises(ranklink.Timeout, ranks=[1]):
                channel.send(big, timeout=0.05)
        group.barrier()
        with raises(ranklink.Timeout, "rank 0", "send", ranks=[1]):
            channel.recv(big)
        channel.destroy()
        group.barrier()
        return group.create_channel(1 - group.rank, "t").id != channel.id

    assert launch(rank) == [True, True]


@pytest.mark.parametrize("ending", ["close", "destroy"])
def test_what_was_sent_is_delivered_before_the_end_is_seen(launch, flags, ending):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        if group.rank == 0:
            channel.send(pattern(8 << 20), async_op=True)
            for n in range(20):
                channel.send(pattern(50_000, n), async_op=True)
            channel.notify(1, async_op=True)
            group.close() if ending == "close" else channel.destroy()
            return flags.set("ended")
        big, small = np.empty(8 << 20, np.uint8), np.empty(50_000, np.uint8)
        channel.recv(big)
        flags.wait("ended")
        for n in range(20):
            channel.recv(small)
            assert np.array_equal(small, pattern(50_000, n))
        channel.wait(1)
        with raises(ranklink.Error, ranks=[0]) as caught:
            channel.recv(small)
        return np.array_equal(big, pattern(8 << 20)), caught.error.cause

    assert launch(rank)[1] == (True, "left" if ending == "close" else "stale")


def test_a_message_from_a_rank_that_has_left_needs_no_earlier_channel(launch, flags):
    def rank(group):
        if group.rank == 0:
            group.isend(b"goodbye", 1)
            group.close()
            return flags.set("left")
        flags.wait("left")
        inbox = bytearray(7)
        group.recv(inbox)
        with raises(ranklink.PeerLost, cause="left", ranks=[0]):
            group.recv(inbox)
        return inbox

    assert launch(rank)[1] == b"goodbye"


def test_a_death_fails_every_call_that_depends_on_the_rank(launch):
    def rank(group):
        region = group.allocate(8, "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        remote = channel.remote("r")
        if group.rank == 1:
            channel.wait(0)
            die()
        works = [
            group.irecv(bytearray(1), 1),
            group.irecv(bytearray(1)),
            group.isend(np.zeros(1 << 20), 1),
            channel.wait(1, async_op=True),
            group.barrier(async_op=True),
        ]
        channel.notify(0)
        for call in (
            *(work.wait for work in works),
            lambda: channel.put(b"x", remote),
            lambda: group.create_channel(1, "new"),
        ):
            with raises(ranklink.PeerLost, "rank 1", cause="died", ranks=[1]) as caught:
                call()
        region.close()
        return caught.error.pid

    job = launch.start(rank)
    assert job.results()[0] == job.ranks[1].pid


def test_threads_use_different_channels_at_once(launch):
    def rank(group):
        specs = [ranklink.ChannelSpec(1 - group.rank, "t", reuse_index=n) for n in range(4)]
        good = []

        def exchange(channel):
            for n in range(60):
                size = SIZES[(n + channel.reuse_index) % (len(SIZES) - 1)]
                data, inbox = np.full(size, channel.reuse_index, np.uint8), np.empty(size, np.uint8)
                sending = channel.send(data, async_op=True)
                channel.recv(inbox)
                sending.wait()
                good.append(np.array_equal(inbox, data))

        threads = [
            threading.Thread(target=exchange, args=[c]) for c in group.create_channels(specs)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return good.count(True)

    assert launch(rank) == [240, 240]


def test_a_dropped_work_keeps_its_buffer_until_it_is_done(launch):
    def rank(group):
        if group.rank == 0:
            data = pattern(4 << 20)
            alive = weakref.ref(data)
            group.isend(data, 1)
            del data
            gc.collect()
            assert alive() is not None
            group.barrier()
            return eventually(lambda: alive() is None)
        group.barrier()
        inbox = np.empty(4 << 20, np.uint8)
        group.recv(inbox, 0)
        return np.array_equal(inbox, pattern(4 << 20))

    assert launch(rank) == [True, True]
