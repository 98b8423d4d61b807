"""Numbered, checked traffic of every kind on one channel, in both directions at once."""

from itertools import count

import numpy as np

import ranklink
from tests.tools.inside import pattern, raises
from tests.tools.ranks import each

# Inline, one packet, many packets, zero-copy, and spread over the rails.
_SIZES = (8, 3000, 50_000, 100_000, 300_000)
_AREA = max(_SIZES)
_BATCH = len(_SIZES)
_OFFSETS, _LENGTHS = np.arange(100) * 600, np.full(100, 500)
_IN_BATCH = (_OFFSETS[:, None] + np.arange(500)).ravel()


class MixedTraffic:
    def __init__(self, launch, flags, **options):
        self._flags, self._marks = flags, count()
        self.job = launch.start(lambda group: _rank(group, flags), **options)
        self.wait_for_a_round()

    def wait_for_a_round(self):
        """Returns once both ranks have been through a whole round that began after this call."""
        mark = f"mark{next(self._marks)}"
        self._flags.set(mark)
        self.job.wait_for(self._flags, *each(mark, (0, 1)))

    def finish(self):
        self._flags.set("stop")
        first, second = self.job.results()
        assert first == second


def allocate_regions(group):
    """For `one_round`: the one to publish, and the local one."""
    return group.allocate((_BATCH + 1) * _AREA, "areas"), group.allocate(2 * _AREA, "local")


def _rank(group, flags):
    region, local = allocate_regions(group)
    channel = group.create_channel(1 - group.rank, "mixed", memory=[region])
    assert channel.transport == "rdma"
    marks = 0
    for number in count():
        is_marked = flags.is_set(f"mark{marks}")
        one_round(channel, group.rank, number, region, local)
        if is_marked:
            flags.set(f"mark{marks}-{group.rank}")
            marks += 1
        # This also keeps the next round's puts behind this round's checks.
        mine, theirs = np.array([number, flags.is_set("stop")]), np.zeros(2, np.int64)
        channel.send(mine)
        channel.recv(theirs)
        assert theirs[0] == number
        if mine[1] or theirs[1]:
            break
    for slot in range(_BATCH + 1):
        with raises(ranklink.Timeout):
            channel.wait(slot, timeout=0)
    group.barrier()
    return number


def one_round(channel, rank, number, region, local):
    mine, theirs = (pattern(_AREA, (number, each)) for each in (rank, 1 - rank))
    remote, areas = channel.remote("areas"), region.array().reshape(-1, _AREA)
    inboxes, backs = ([np.zeros(size, np.uint8) for size in _SIZES] for _ in range(2))
    local.array()[:_AREA] = mine
    there = _OFFSETS + _BATCH * _AREA
    works = [
        channel.put_batch(local, remote, _OFFSETS, there, _LENGTHS, notify=_BATCH, async_op=True),
        channel.get_batch(local, remote, _OFFSETS + _AREA, there, _LENGTHS, async_op=True),
    ]
    for slot, size in enumerate(_SIZES):
        works += [
            channel.send(mine[-size:], async_op=True),
            channel.put(mine[:size], remote, slot * _AREA, notify=slot, async_op=True),
            channel.get(backs[slot], remote, slot * _AREA, async_op=True),
            channel.recv(inboxes[slot], async_op=True),
        ]
    channel.wait(_BATCH)
    assert np.array_equal(areas[_BATCH, _IN_BATCH], theirs[_IN_BATCH])
    for slot, size in enumerate(_SIZES):
        channel.wait(slot)
        assert np.array_equal(areas[slot, :size], theirs[:size])
    for work in works:
        work.wait()
    assert np.array_equal(local.array()[_AREA + _IN_BATCH], mine[_IN_BATCH])
    for size, inbox, back in zip(_SIZES, inboxes, backs, strict=True):
        assert np.array_equal(inbox, theirs[-size:])
        assert np.array_equal(back, mine[:size])
