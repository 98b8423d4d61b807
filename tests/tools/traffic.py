"""Checked traffic that goes on while a test disturbs the daemons."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np

import ranklink
from tests.tools.daemons import eventually
from tests.tools.inside import exchange, pattern
from tests.tools.ranks import each
from tests.tools.reference import check

_SIZES = (8, 5000, 300_000)
_MAX_BYTES = max(_SIZES)
_SIZE = 4
# A rank of four has a ring channel to each neighbour, and a default channel to every other rank.
_CHANNELS_AT_REST = 5


class Traffic:
    """Four ranks in a ring. One thread of each moves data, and another gives commands."""

    def __init__(self, launch, flags, daemons):
        self._flags, self._daemons = flags, daemons
        self._marks = count()
        self.job = launch.start(lambda group: _rank(group, flags), _SIZE, on=daemons)
        self.wait_for_progress()

    def wait_for_progress(self):
        """Returns once every rank has made, used and destroyed another channel."""
        mark = f"mark{next(self._marks)}"
        self._flags.set(mark)
        self.job.wait_for(self._flags, *each(mark, range(_SIZE)))

    def finish(self):
        """Checks that status is whole, and returns the transports that were used."""
        self._flags.set("stop-commands")
        self.job.wait_for(self._flags, *each("quiet", range(_SIZE)))
        whole = dict.fromkeys(range(_SIZE), ("running", _CHANNELS_AT_REST))
        eventually(lambda: {r: s for d in self._daemons for r, s in d.held().items()} == whole)
        ends = [end for daemon in self._daemons for end in daemon.channels()]
        assert {end["state"] for end in ends} == {"ready"}
        by_ranks = {(end["id"], end["rank"]): end for end in ends}
        for end in ends:
            assert end["remote_regions"] == by_ranks[end["id"], end["peer"]]["local_regions"]
        self._flags.set("stop-transfers")
        return set().union(*self.job.results())


def _rank(group, flags):
    neighbours = sorted({(group.rank + 1) % _SIZE, (group.rank - 1) % _SIZE})
    region = group.allocate(_SIZE * _MAX_BYTES, "ring")
    ring = group.create_channels(
        ranklink.ChannelSpec(peer, "ring", memory=[region]) for peer in neighbours
    )
    group.barrier()
    failed = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        transfers = pool.submit(_transfer, group, region, ring, flags, failed)
        try:
            _command(group, neighbours, flags, transfers)
        except BaseException:
            failed.set()
            raise
        flags.set(f"quiet-{group.rank}")
        transfers.result()
    return {channel.transport for channel in ring}


def _agree(group, value, tag):
    """Rank 0's value, so that all stop after the same round."""
    word = np.array([value], np.int64)
    if group.rank:
        group.recv(word, 0, tag=tag)
    for peer in range(1, _SIZE) if group.rank == 0 else ():
        group.send(word, peer, tag=tag)
    return word[0]


def _transfer(group, region, ring, flags, failed):
    slots = region.array().reshape(_SIZE, -1)
    for step in count():
        if failed.is_set() or _agree(group, flags.is_set("stop-transfers"), tag=1):
            return
        nbytes = _SIZES[step % len(_SIZES)]
        mine, back = pattern(nbytes, (step, group.rank)), np.zeros(nbytes, np.uint8)
        for channel in ring:
            exchange(channel, step, nbytes)
            remote = channel.remote("ring")
            channel.put(mine, remote, group.rank * _MAX_BYTES, notify=0)
            channel.wait(0)
            assert np.array_equal(
                slots[channel.peer, :nbytes], pattern(nbytes, (step, channel.peer))
            )
            channel.get(back, remote, group.rank * _MAX_BYTES)
            assert np.array_equal(back, mine)
        check(group, "all_reduce", nbytes // 8 + step)
        # Leaves the daemons some of a small machine.
        time.sleep(0.005)


def _command(group, neighbours, flags, transfers):
    marks = 0
    for step in count():
        if transfers.done() or _agree(group, flags.is_set("stop-commands"), tag=2):
            return
        is_marked = flags.is_set(f"mark{marks}")
        with group.register(pattern(64, (step, group.rank)), "passing") as region:
            for peer in neighbours:
                channel = group.create_channel(peer, f"passing{step}")
                assert not channel.reused
                channel.update_mem(add=[region])
                got = np.zeros(64, np.uint8)
                channel.get(got, channel.remote("passing"))
                assert np.array_equal(got, pattern(64, (step, peer)))
                exchange(channel, step)
                channel.update_mem(remove=[region])
                group.send(b"", peer, tag=3)
                group.recv(bytearray(), peer, tag=3)
                channel.destroy()
        if is_marked:
            flags.set(f"mark{marks}-{group.rank}")
            marks += 1
