"""Messages and collectives for a RawRank, made from docs/wire.md alone. It has only TCP."""

import hashlib
import queue
import socket
import threading
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise

import numpy as np

from tests.tools import raw_rank as raw
from tests.tools.raw_rank import GREETING, PATIENCE, Frame, read_frame

_OPERATIONS = [
    *("barrier", "all_reduce", "reduce", "broadcast", "all_gather"),
    *("reduce_scatter", "gather", "scatter", "all_to_all"),
]
_SUM = 1
_MESH, _PAIRWISE, _NB, _WHOLE_RING = 3, 6, 10, 13
_FRAME_BYTES, _PASS_BYTES = 1 << 20, 1 << 19


class RawChannel:
    """A thread takes each message as it arrives, so a send never waits for a receive."""

    def __init__(self, info, descriptor):
        self.info = info
        self._stream = socket.socket(fileno=descriptor)
        self._stream.setblocking(True)
        self._stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        raw.send_ready(self._stream)
        self._lock = threading.RLock()
        self._seq, self._credit = 0, 2 << 20
        self._offered, self._accepted = {}, {}
        self._inbox = defaultdict(queue.SimpleQueue)
        self._write(GREETING)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def send(self, key, dtype, data):
        """`key` is a context, a tag and a detail."""
        context, tag, detail = key
        is_sent = threading.Event()
        with self._lock:
            self._seq += 1
            frame = Frame(raw.MESSAGE, 0, dtype, context, self._seq, tag, detail, data)
            if len(data) <= min(1 << 16, self._credit - 256):
                self._credit -= len(data) + 256
                return self._write(frame)
            self._offered[self._seq] = data, is_sent
            body = bytes(8) + detail.to_bytes(8, "little")
            self._write(frame._replace(kind=raw.OFFER, value=len(data), payload=body))
        return is_sent

    def receive(self, key):
        """Returns the message's dtype and bytes."""
        with self._lock:
            inbox = self._inbox[key]
        dtype, arrival = inbox.get(timeout=PATIENCE)
        return dtype, arrival.get(timeout=PATIENCE)

    def close(self, fault):
        with suppress(OSError):
            self._write(Frame(raw.CLOSE, payload=fault.SerializeToString()))
        self._reader.join(PATIENCE)
        self._stream.close()

    def _write(self, frame):
        with self._lock:
            self._stream.sendall(frame.pack())

    def _read(self):
        with suppress(OSError, EOFError):
            while (frame := read_frame(self._stream)).kind != raw.CLOSE:
                with self._lock:
                    self._on_frame(frame)

    def _on_frame(self, frame):
        if frame.kind == raw.MESSAGE:
            self._hold(frame, frame.value).put(frame.payload)
            self._write(Frame(raw.CREDIT, value=len(frame.payload) + 256))
        elif frame.kind == raw.OFFER:
            arrival = self._hold(frame, int.from_bytes(frame.payload[8:16], "little"))
            self._accepted[frame.seq] = frame.value, bytearray(), arrival
            self._write(Frame(raw.ACCEPT, seq=frame.seq))
        elif frame.kind == raw.DATA:
            size, data, arrival = self._accepted[frame.seq]
            data += frame.payload
            if len(data) == size:
                arrival.put(bytes(self._accepted.pop(frame.seq)[1]))
        elif frame.kind == raw.ACCEPT:
            data, is_sent = self._offered.pop(frame.seq)
            for at in range(0, max(len(data), 1), _FRAME_BYTES):
                self._write(Frame(raw.DATA, seq=frame.seq, payload=data[at : at + _FRAME_BYTES]))
            is_sent.set()
        elif frame.kind == raw.CREDIT:
            self._credit += frame.value

    def _hold(self, frame, detail):
        arrival = queue.SimpleQueue()
        self._inbox[frame.arg, frame.key, detail].put((frame.dtype, arrival))
        return arrival


def open_default_channels(rank):
    """A RawChannel for each peer. The peer may have asked for it first."""
    peers = set(range(len(rank.roster.members))) - {rank.rank}
    for peer in peers:
        rank.create(peer=peer, automatic=True, transport="tcp")
    channels = {}
    while set(channels) != peers:
        ready, (descriptor,) = rank.next("channel_ready")
        channels[ready.channel.peer] = RawChannel(ready.channel, descriptor)
    return channels


class RawGroup:
    """Takes float32 arrays and returns new ones. Its reductions are sums."""

    def __init__(self, rank, channels, ranks=None, context=0):
        self._raw, self._channels, self._context = rank, channels, context
        self._ranks = ranks or range(len(rank.roster.members))
        self.rank, self.size = self._ranks.index(rank.rank), len(self._ranks)
        self._number, self._sends = 0, []
        pods = {}
        for number, member in enumerate(rank.roster.members[each] for each in self._ranks):
            pods.setdefault(member.pod, {}).setdefault(member.site, []).append(number)
        servers = [server for pod in pods.values() for server in pod.values()]
        self._widths = max(map(len, servers)), max(map(len, pods.values())), len(pods)
        self._ring = [each for server in servers for each in server]
        self._position = self._ring.index(self.rank)
        self._next, self._previous = self._at(1), self._at(-1)

    def first_subgroup(self, ranks, name=None):
        members, quoted = ", ".join(map(str, ranks)), f"'{name}'" if name else "None"
        text = f"({self._context}, ({members}), {quoted}, 1)"
        digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")
        context = 2 * (digest % (2**63 - 2) + 1)
        return RawGroup(self._raw, self._channels, [self._ranks[each] for each in ranks], context)

    def default_barrier(self):
        if self.size <= 8:
            self._begin("barrier", algorithms=[_NB] * 3)
            return self._end(disseminate=True)
        self._begin("barrier", algorithms=[_MESH] * 3)
        children = range(self.size)[8 * self.rank + 1 : 8 * self.rank + 9]
        for child in children:
            self._receive(child)
        if self.rank:
            self._send((self.rank - 1) // 8)
            self._receive((self.rank - 1) // 8)
        for child in children:
            self._send(child)
        return self._end()

    def barrier(self):
        self._begin("barrier")
        for _ in range(self.size - 1):
            self._send(self.rank + 1)
            self._receive(self.rank - 1)
        self._end()

    def all_reduce(self, values):
        values, size = values.copy(), self.size
        self._begin("all_reduce", len(values), _SUM)
        for part in _passes(values, _PASS_BYTES * size):
            grain = 32 if len(part) >= 8 * size * 32 else 1
            starts = [len(part) * i // size // grain * grain for i in range(size)]
            slices = [part[start:end] for start, end in pairwise([*starts, len(part)])]
            self._phase(slices, reduces=True)
            self._phase(slices, reduces=False)
        self._end(disseminate=not len(values))
        return values

    def reduce_scatter(self, blocks):
        blocks = blocks.copy()
        self._begin("reduce_scatter", blocks.shape[1], _SUM)
        for part in _passes(blocks, self._block_bytes()):
            self._phase([part[each] for each in self._ring], reduces=True)
        self._end(disseminate=not blocks.size)
        return blocks[self.rank]

    def all_gather(self, values):
        blocks = np.tile(values, (self.size, 1))
        self._begin("all_gather", len(values))
        for part in _passes(blocks, _PASS_BYTES):
            self._phase([part[each] for each in self._ring], reduces=False)
        self._end(disseminate=not len(values))
        return blocks

    def broadcast(self, values, root):
        values = values.copy()
        self._begin("broadcast", len(values), root=root)
        for part in _passes(values, _PASS_BYTES):
            if self.rank != root:
                part[:] = self._receive(self._previous)
            if self._next != root:
                self._send(self._next, part)
        self._end(disseminate=True)
        return values

    def reduce(self, values, root):
        values = values.copy()
        self._begin("reduce", len(values), _SUM, root)
        for part in _passes(values, _PASS_BYTES):
            if self._previous != root:
                part += self._receive(self._previous)
            if self.rank != root:
                self._send(self._next, part)
        self._end(disseminate=True)
        return values

    def scatter(self, blocks, root):
        blocks = blocks.copy()
        self._begin("scatter", blocks.shape[1], root=root)
        for part in _passes(blocks, self._block_bytes()):
            for owner in reversed(self._up_to(root)):
                if self.rank != root:
                    part[owner] = self._receive(self._previous)
                if owner != self.rank:
                    self._send(self._next, part[owner])
        self._end(disseminate=True)
        return blocks[self.rank]

    def gather(self, values, root):
        blocks = np.tile(values, (self.size, 1))
        self._begin("gather", len(values), root=root)
        for part in _passes(blocks, self._block_bytes()):
            for owner in self._up_to(root):
                if owner != self.rank:
                    part[owner] = self._receive(self._next)
                if self.rank != root:
                    self._send(self._previous, part[owner])
        self._end(disseminate=True)
        return blocks

    def all_to_all(self, blocks):
        first = _MESH if self._widths[0] <= 16 else _PAIRWISE
        self._begin("all_to_all", algorithms=[first, _PAIRWISE, _PAIRWISE])
        others = [each for each in range(self.size) if each != self.rank]
        result = blocks.copy()
        for peer in others:
            self._send(peer, blocks[peer])
        for peer in others:
            result[peer] = self._receive(peer)
        self._end(disseminate=True)
        return result

    def _at(self, offset):
        return self._ring[(self._position + offset) % self.size]

    def _up_to(self, root):
        """This rank and those after it in the ring, up to the root and without it."""
        onward = [self._at(offset) for offset in range(self.size)]
        return onward[1:] if self.rank == root else onward[: onward.index(root)]

    def _block_bytes(self):
        return min(_PASS_BYTES, (1 << 24) // self.size)

    def _phase(self, slices, reduces):
        for k in range(self.size - 1):
            sent, received = (
                slices[(self._position - k - reduces - n) % self.size] for n in (0, 1)
            )
            if len(sent):
                self._send(self._next, sent)
            if len(received):
                received[:] = self._receive(self._previous) + (received if reduces else 0)

    def _begin(self, name, count=0, reduce_op=0, root=0, algorithms=(_WHOLE_RING,) * 3):
        self._number += 1
        self._dtype = raw.UINT8 if name == "barrier" else raw.FLOAT32
        algorithm = sum(algorithms[n] << 4 * n for n in range(3) if self._widths[n] > 1)
        tag = self._number << 40 | _OPERATIONS.index(name) << 36 | reduce_op << 32
        self._key = self._context + 1, tag | algorithm << 20 | root, self._dtype << 48 | count

    def _end(self, disseminate=False):
        distance = 1
        while disseminate and distance < self.size:
            self._send(self.rank + distance)
            self._receive(self.rank - distance)
            distance *= 2
        while self._sends:
            assert self._sends.pop().wait(PATIENCE)

    def _channel(self, peer):
        return self._channels[self._ranks[peer % self.size]]

    def _send(self, peer, values=b""):
        if is_sent := self._channel(peer).send(self._key, self._dtype, bytes(values)):
            self._sends.append(is_sent)

    def _receive(self, peer):
        dtype, data = self._channel(peer).receive(self._key)
        assert dtype == self._dtype
        return np.frombuffer(data, np.float32)


def _passes(values, nbytes):
    width = nbytes // values.itemsize
    return [values[..., start : start + width] for start in range(0, values.shape[-1], width)]
