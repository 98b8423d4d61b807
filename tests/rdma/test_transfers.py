"""Where the bytes go, by the interfaces' counters."""

import socket
import time

import numpy as np
import pytest

import ranklink
from tests.tools.inside import exchange, freeze, pattern, peer_pid, raises, thaw
from tests.tools.soft_roce import resources, sent_by

MIB = 1 << 20
ETH_P_IP = 0x800


def is_about(counted, nbytes):
    """Headers and acknowledgements add a few per cent, and a slow guest may send some twice."""
    return nbytes <= counted < 1.5 * nbytes


@pytest.mark.parametrize(("count", "nbytes"), [(64, 32 << 10), (1, 4 * MIB)])
def test_messages_cross_the_devices_and_not_tcp(launch, cables, count, nbytes):
    def rank(group):
        channel, data = group.create_channel(1 - group.rank, "t"), pattern(nbytes)
        exchange(channel)
        before = cables[0].sent(0), sent_by("lo")
        group.barrier()
        for _ in range(count):
            if group.rank == 0:
                channel.send(data)
            else:
                inbox = np.zeros_like(data)
                channel.recv(inbox)
                assert np.array_equal(inbox, data)
        group.barrier()
        return channel.transport, cables[0].sent(0) - before[0], sent_by("lo") - before[1]

    transport, by_rdma, by_tcp = launch(rank)[1]
    assert transport == "rdma"
    assert is_about(by_rdma, count * nbytes)
    assert by_tcp < 100_000


def test_puts_and_gets_need_no_cpu_at_their_target(launch, cables):
    def rank(group):
        pid, region = peer_pid(group), group.allocate(12 * MIB, "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        if group.rank == 1:
            channel.wait(0)
            return np.array_equal(region.array(), pattern(12 * MIB))
        remote, local = channel.remote("r"), group.allocate(12 * MIB, "local")
        freeze(pid)
        # Inline, through the bounce buffer, registered for the call, and split in two.
        for nbytes in (8, 5000, MIB, 12 * MIB):
            data, back = pattern(nbytes), np.zeros(nbytes, np.uint8)
            before = cables[0].sent(0), cables[0].sent(1)
            channel.put(data, remote)
            assert cables[0].sent(0) - before[0] >= nbytes
            channel.get(back, remote)
            assert cables[0].sent(1) - before[1] >= nbytes
            assert np.array_equal(back, data)
        offsets, lengths = np.arange(1000) * 64, np.full(1000, 64)
        channel.get_batch(local, remote, offsets, offsets, lengths)
        channel.put_batch(local, remote, offsets, offsets, lengths)
        thaw(pid)
        channel.notify(0)
        return np.array_equal(local.array()[:64_000], data[:64_000])

    assert launch(rank) == [True, True]


def test_rails_and_queue_pairs_share_a_large_put_by_width(launch, cables, over):
    def rank(group):
        region = group.allocate(12 * MIB, "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        if group.rank == 1:
            channel.wait(0)
            return np.array_equal(region.array(), pattern(12 * MIB))
        remote = channel.remote("r")
        queues = sorted(queue["ifname"] for queue in resources("qp"))
        before = [cable.sent(0) for cable in cables]
        channel.put(pattern(12 * MIB), remote)
        sent = [cable.sent(0) - start for cable, start in zip(cables, before, strict=True)]
        back = np.zeros(12 * MIB, np.uint8)
        channel.get(back, remote)
        assert np.array_equal(back, pattern(12 * MIB))
        channel.notify(0)
        return sent, queues

    options = over((cables[1], 2), (cables[2], 1))
    (sent, queues), is_whole = launch(rank, **options, RANKLINK_RDMA_QUEUE_PAIRS=3)
    assert is_whole
    assert queues == ["rxe2"] * 3 + ["rxe4"] * 3
    assert sent[0] < 10_000
    assert is_about(sent[1], 8 * MIB - 100)
    assert is_about(sent[2], 4 * MIB - 100)


def test_spread_and_small_puts_take_effect_in_order(launch, cables, over):
    def rank(group):
        region = group.allocate(MIB, "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        remote, expected = channel.remote("r"), np.zeros(MIB, np.uint8)
        random, reads = np.random.default_rng(1), []
        for step in range(40):
            nbytes = int(random.choice([8, 5000, 100_000, 300_000]))
            offset = int(random.integers(400_000 - nbytes))
            if step % 3:
                expected[offset : offset + nbytes] = step
                channel.put(np.full(nbytes, step, np.uint8), remote, offset, async_op=True)
            else:
                back = np.zeros(nbytes, np.uint8)
                channel.get(back, remote, offset, async_op=True)
                reads.append((back, expected[offset : offset + nbytes].copy()))
        channel.notify(0)
        channel.wait(0)
        return all(np.array_equal(*pair) for pair in [*reads, (region.array(), expected)])

    options = over((cables[1], 1), (cables[2], 1))
    assert launch(rank, **options, RANKLINK_RDMA_QUEUE_PAIRS=2) == [True, True]


def test_the_traffic_class_marks_the_packets(launch, cables):
    def rank(group):
        exchange(group.create_channel(1 - group.rank, "t"))

    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap:
        tap.bind((cables[0].interfaces[1], ETH_P_IP))
        launch(rank, HCCL_RDMA_TC=132)
        header = tap.recv(20, socket.MSG_DONTWAIT)
    assert (header[9], header[1]) == (socket.IPPROTO_UDP, 132)


def test_a_long_wait_sleeps_until_a_completion_wakes_it(launch):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        exchange(channel)
        before = time.process_time()
        with raises(ranklink.Timeout):
            channel.wait(0, timeout=1)
        used = time.process_time() - before
        exchange(channel)
        return used

    assert max(launch(rank)) < 0.5
