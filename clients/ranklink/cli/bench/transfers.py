"""The kinds of transfer that a benchmark times between a rank and its peer, and their checks."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import ranklink
from ranklink.cli.bench.memory import Bytes, Memory

_BATCH_ENTRIES = 64


def _noise(seed: int, nbytes: int) -> Bytes:
    return np.random.default_rng(seed).integers(256, size=nbytes, dtype=np.uint8)


class Transfers:
    """Each rank of the lower half has a peer in the upper half, and starts the one-sided calls."""

    def __init__(self, group: ranklink.Group, memory: Memory, nbytes: int) -> None:
        self._group, self._memory, self.nbytes = group, memory, nbytes
        peer = (group.rank + group.size // 2) % group.size
        self._data, self._inbox = memory.allocate(nbytes), memory.allocate(nbytes)
        self._regions = group.register(self._data, "data"), group.register(self._inbox, "inbox")
        self.channel = group.create_channel(peer, "bench", memory=self._regions)
        self._leads = group.rank < peer
        self._noise = _noise(0, nbytes), _noise(1, nbytes) | 1
        self._batches = 0

    def close(self) -> None:
        self._group.barrier()
        self.channel.destroy()
        for region in self._regions:
            region.close()

    def run(self, operation: str, repeats: int) -> float:
        """Returns the mean time of a transfer. Raises Mismatch if any byte arrives wrong."""
        group, memory = self._group, self._memory
        self._batches += 1
        own = self._pattern([group.rank])
        is_sum = operation == "all-reduce"
        expected = self._pattern(range(group.size) if is_sum else [self.channel.peer])
        memory.store(self._data, own)
        # So that a byte that never arrives is wrong too.
        memory.store(self._inbox, untouched := ~expected)
        group.barrier()
        if is_sum:
            seconds = self._all_reduce(own, repeats)
        elif operation == "ping-pong":
            seconds = self._ping_pong(repeats)
        else:
            seconds = self._one_sided(self._call(operation), repeats)
            if self._leads == operation.startswith("put"):
                expected = untouched
        self._check(operation, self._inbox, expected)
        return seconds / repeats

    def _pattern(self, ranks: Sequence[int]) -> Bytes:
        """The sum of these ranks' data. Each byte differs from the last batch's and the peer's."""
        base, step = self._noise
        peers = self._group.size // 2
        turns = sum(2 * (self._batches + rank % peers) + rank // peers for rank in ranks)
        total: Bytes = base * np.uint8(len(ranks) % 256) + step * np.uint8(turns % 256)
        return total

    def _check(self, operation: str, buffer: object, expected: Bytes) -> None:
        found = self._memory.load(buffer)
        if np.array_equal(found, expected):
            return
        wrong, rank = found != expected, self._group.rank
        first = int(wrong.argmax())
        raise ranklink.Mismatch(
            f"bench: {operation} of {self.nbytes} bytes over {self.channel.transport} delivered "
            f"wrong data to rank {rank} ({self._memory.name}): {np.count_nonzero(wrong)} wrong, "
            f"and byte {first} is {found[first]:#04x} where {expected[first]:#04x} was expected",
            ranks=[rank],
        )

    def _ping_pong(self, repeats: int) -> float:
        send, recv, data, inbox = self.channel.send, self.channel.recv, self._data, self._inbox
        started = time.perf_counter()
        if self._leads:
            for _ in range(repeats):
                send(data)
                recv(inbox)
        else:
            for _ in range(repeats):
                recv(inbox)
                send(data)
        return (time.perf_counter() - started) / 2

    def _call(self, operation: str) -> Callable[[], object]:
        channel, (data, inbox) = self.channel, self._regions
        cuts = np.linspace(0, self.nbytes, min(_BATCH_ENTRIES, self.nbytes) + 1, dtype=np.int64)
        # Backwards, so that no transport can join the entries into one copy.
        starts, lengths = cuts[-2::-1].copy(), np.diff(cuts)[::-1].copy()
        source, target = channel.remote("data"), channel.remote("inbox")
        return {
            "put": partial(channel.put, self._data, target),
            "get": partial(channel.get, self._inbox, source),
            "put-batch": partial(channel.put_batch, data, target, starts, starts, lengths),
            "get-batch": partial(channel.get_batch, inbox, source, starts, starts, lengths),
        }[operation]

    def _one_sided(self, call: Callable[[], object], repeats: int) -> float:
        started = time.perf_counter()
        if self._leads:
            for _ in range(repeats):
                call()
            self.channel.notify(0)
        else:
            self.channel.wait(0)
        return time.perf_counter() - started

    def _all_reduce(self, own: Bytes, repeats: int) -> float:
        """A sum of sums would hide a wrong byte, so each starts from the rank's own data."""
        seconds = 0.0
        for _ in range(repeats):
            self._memory.store(self._inbox, own)
            self._group.barrier()
            started = time.perf_counter()
            self._group.all_reduce(self._inbox)
            seconds += time.perf_counter() - started
        return seconds
