"""A rank that either release can run: rounds of checked traffic of every kind.

It prints each round's number, and stops after the round in which any rank's input has ended.
"""

import select
import sys
from itertools import count

import numpy as np

import ranklink

# In elements: inline, eager, and large enough for a single copy and for the ring algorithms.
SIZES = (1, 700, 150_000)


def data(size, *seed):
    return np.random.default_rng(seed).integers(1 << 40, size=size)


def expect(got, wanted):
    assert np.array_equal(got, wanted)


def messages(group, step, size):
    peers = [peer for peer in range(group.size) if peer != group.rank]
    sends = [group.isend(data(size, step, group.rank, peer), peer, tag=step) for peer in peers]
    for _ in peers:
        inbox = np.zeros(size, np.int64)
        expect(inbox, data(size, step, group.recv(inbox, tag=step), group.rank))
    for send in sends:
        send.wait()


def one_sided(group, channel, areas, step, size):
    mine, theirs = data(size, step, group.rank), data(size, step, channel.peer)
    for area in areas:
        remote, back = channel.remote(area.name), np.zeros(size, np.int64)
        channel.put(mine, remote, notify=0)
        channel.wait(0)
        expect(area.array(np.int64)[:size], theirs)
        channel.get(back, remote)
        expect(back, mine)
        with group.register(np.zeros(size, np.int64), "batch") as local:
            offsets = np.arange(min(size, 100)) * 8
            channel.get_batch(local, remote, offsets, offsets, np.full_like(offsets, 8))
            expect(local.array(np.int64)[:100], mine[:100])
            channel.put_batch(local, remote, offsets, offsets, np.full_like(offsets, 8), notify=1)
        channel.wait(1)
        expect(area.array(np.int64)[:size], theirs)
        sending = channel.send(mine, async_op=True)
        channel.recv(back)
        sending.wait()
        expect(back, theirs)


def commands(group, peer, step):
    with group.register(data(8, step, group.rank), "passing") as region:
        channel, got = group.create_channel(peer, f"passing{step}"), np.zeros(8, np.int64)
        channel.update_mem(add=[region])
        channel.get(got, channel.remote("passing"))
        expect(got, data(8, step, peer))
        group.barrier()
        channel.update_mem(remove=[region])
        group.barrier()
        channel.destroy()


def collectives(group, step, size):
    me, root = group.rank, step % group.size
    everyone = np.stack([data((group.size, size), step, rank) for rank in range(group.size)])
    mine, total = everyone[me], everyone.sum(axis=0)
    whole, part = mine.copy(), np.zeros(size, np.int64)
    group.all_reduce(whole)
    expect(whole, total)
    group.reduce(whole := mine.copy(), root)
    expect(whole, total if me == root else mine)
    group.broadcast(whole := mine.copy(), root)
    expect(whole, everyone[root])
    group.all_gather(whole, mine[0])
    expect(whole, everyone[:, 0])
    group.gather(whole, mine[-1], root)
    expect(whole, everyone[:, -1 if me == root else 0])
    group.reduce_scatter(part, mine)
    expect(part, total[me])
    group.scatter(part, mine, root)
    expect(part, everyone[root, me])
    group.all_to_all(whole, mine)
    expect(whole, everyone[:, me])
    group.all_to_all(whole, mine[::-1].copy(), [size] * group.size, [size] * group.size)
    expect(whole, everyone[:, -1 - me])


def work(group):
    """Of four ranks on two nodes, each has one peer on its own node and one on the other."""
    peers = [group.rank ^ 1, group.rank ^ 2]
    areas = {
        peer: [
            group.allocate(8 * max(SIZES), f"allocated{peer ^ group.rank}"),
            group.register(np.zeros(max(SIZES), np.int64), f"registered{peer ^ group.rank}"),
        ]
        for peer in peers
    }
    channels = [group.create_channel(peer, "kept", memory=areas[peer]) for peer in peers]
    for step in count():
        for size in SIZES:
            messages(group, step, size)
            collectives(group, step, size)
            for channel in channels:
                one_sided(group, channel, areas[channel.peer], step, size)
        for peer in peers:
            commands(group, peer, step)
            pair = group.new_group(sorted([group.rank, peer]), f"pair{step}")
            messages(pair, step, SIZES[1])
            collectives(pair, step, SIZES[1])
            pair.close()
        print(step, flush=True)
        stops = np.array([len(select.select([sys.stdin], [], [], 0.02)[0])])
        group.all_reduce(stops)
        if stops[0]:
            break
    return [channel.transport for channel in channels]


try:
    with ranklink.init() as world:
        print(*work(world))
except ranklink.PeerLost as error:
    print(error.cause, error.ranks[0])
