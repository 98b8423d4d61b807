"""Sends and receives the messages of one link. Jobs take turns, so that none starves another."""

import asyncio
from collections import OrderedDict, defaultdict, deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import structlog

from ranklinkd.core.records import messages
from ranklinkd.core.records.events import Congested, Received
from ranklinkd.core.records.messages import Message
from ranklinkd.core.state.roster_index import index
from ranklinkd.core.work import Steps, chunks
from ranklinkd.edges.network.stream import Stream
from ranklinkd.edges.runtime.runner import Runner
from ranklinkd.peers import frames
from ranklinkd.peers.frames import MAC_BYTES, MAX_FRAME_BYTES, Framer
from ranklinkd.peers.handshake import Handshake
from ranklinkd.peers.v1.peers_pb2 import Envelope
from ranklinkd.wire import pieces

# Frames are small, because a daemon of an earlier release handles a whole frame at once.
_BATCH_BYTES = 8 << 10
_LARGE_BYTES = 64 << 10
_STEPS_PER_FRAME = 64
_MESSAGES_PER_STEP = 8
# A job's work pauses when this many messages and regions wait to be sent, until half are gone.
_CONGESTED_ITEMS = 1 << 14
# Frames are read ahead of their handling, so that a busy job's do not block the socket.
_MAX_UNHANDLED_BYTES = 32 << 20
# In the scheduler, all links together count as one user.
_SCHEDULER_OWNER = "links"

_Encoded = Generator[list[bytes] | None, None, None]
_log = structlog.get_logger()


@dataclass(slots=True)
class _Outbox:
    waiting: deque[Message] = field(default_factory=deque)
    items: int = 0
    is_congested: bool = False
    encoded: _Encoded = field(init=False)


class LinkTraffic:
    def __init__(
        self, runner: Runner, number: int, stream: Stream, framer: Framer, handshake: Handshake
    ) -> None:
        self.stream = stream
        self.key = handshake.key
        self._takes_parts = handshake.peer.takes_parts
        self._takes_compressed = handshake.peer.relays
        self._parts: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._runner = runner
        self._number = number
        self._framer = framer
        self._outboxes: OrderedDict[str, _Outbox] = OrderedDict()
        self._has_output = asyncio.Event()
        self._unhandled: dict[asyncio.Future[None], int] = {}
        self._unhandled_bytes = 0
        self._has_progressed = asyncio.Event()
        self._error: BaseException | None = None

    def send(self, message: Message, queue: str) -> None:
        if (outbox := self._outboxes.get(queue)) is None:
            outbox = self._outboxes[queue] = _Outbox()
            outbox.encoded = self._drain(queue, outbox)
        outbox.waiting.append(message)
        outbox.items += _items(message)
        self._has_output.set()
        if outbox.items > _CONGESTED_ITEMS:
            self._set_congested(queue, outbox, True)

    def close(self) -> None:
        for future in self._unhandled:
            future.cancel()
        outboxes, self._outboxes = self._outboxes, OrderedDict()
        for queue, outbox in outboxes.items():
            self._set_congested(queue, outbox, False)

    def _set_congested(self, queue: str, outbox: _Outbox, is_congested: bool) -> None:
        if outbox.is_congested != is_congested:
            outbox.is_congested = is_congested
            self._runner.submit(Congested(self._number, queue, is_congested))

    async def write(self) -> None:
        """Runs until it is cancelled, or the connection breaks."""
        with suppress(OSError):
            while await self._has_output.wait() and not self.stream.writer.is_closing():
                frame = await self._runner.scheduler.start(
                    _SCHEDULER_OWNER, (self, "write"), self._next_frame()
                )
                self.stream.write(*frame)
                await self.stream.writer.drain()
                if not self._outboxes:
                    self._has_output.clear()

    def _next_frame(self) -> Steps[list[bytes]]:
        """Fills a frame from the queue that has waited longest, then from the next ones."""
        body: list[bytes] = []
        size = 0
        for _ in range(_STEPS_PER_FRAME):
            if not self._outboxes or size >= _BATCH_BYTES:
                break
            encoded = next(next(iter(self._outboxes.values())).encoded) or []
            body, size = body + encoded, size + pieces.size(encoded)
            yield
        if self._outboxes:
            self._outboxes.move_to_end(next(iter(self._outboxes)))
        return (yield from self._framer.seal(body)) if body else []

    def _drain(self, queue: str, outbox: _Outbox) -> _Encoded:
        """Encodes the outbox's messages. Each step yields bytes that are ready to send, or None."""
        while outbox.waiting:
            message = outbox.waiting[0]
            encoded = yield from frames.encode(message, queue, compress=self._takes_compressed)
            if (size := pieces.size(encoded)) > MAX_FRAME_BYTES - MAC_BYTES - _BATCH_BYTES:
                # The peer would close the link, which other jobs share.
                _log.warning("a message is too large", kind=type(message).__name__, size=size)
                encoded = []
            elif size > _LARGE_BYTES and self._takes_parts:
                yield from frames.in_parts(encoded, queue)
                encoded = []
            outbox.items -= _items(outbox.waiting.popleft())
            if not outbox.waiting:
                # Breaks the reference cycle between the outbox and this generator.
                del self._outboxes[queue], outbox.encoded
            if outbox.items <= _CONGESTED_ITEMS // 2:
                self._set_congested(queue, outbox, False)
            yield encoded

    async def read(self) -> None:
        """Runs until the connection ends. Raises ValueError if the peer breaks the protocol."""
        scheduler = self._runner.scheduler
        with suppress(EOFError, OSError):
            while True:
                # Each part counts as a sign of life, since a large frame can be slow to arrive.
                frame = await self.stream.read(MAX_FRAME_BYTES, self._on_part)
                opening = self._framer.open(memoryview(frame))
                self._dispatch(
                    await scheduler.start(_SCHEDULER_OWNER, (self, "read"), opening), len(frame)
                )
                del frame
                await self._wait_for_handlers(_MAX_UNHANDLED_BYTES)
        await self._wait_for_handlers(0)

    def _on_part(self) -> None:
        self._runner.submit(Received(self._number, ()))

    def _dispatch(self, envelopes: Sequence[Envelope], size: int) -> None:
        queues = defaultdict(list)
        for envelope in envelopes:
            queues[envelope.queue].append(envelope)
        for queue, listed in queues.items():
            steps = self._handle(listed, is_large=size > _LARGE_BYTES)
            future = self._runner.scheduler.start(_SCHEDULER_OWNER, (self, "handle", queue), steps)
            if future.done():
                future.result()
            else:
                self._unhandled[future] = size
                self._unhandled_bytes += size
                future.add_done_callback(self._on_handled)

    def _handle(self, envelopes: list[Envelope], *, is_large: bool) -> Steps[None]:
        for number, chunk in enumerate(chunks(envelopes, _MESSAGES_PER_STEP)):
            if number:
                yield
            decoded = []
            for envelope in chunk:
                if envelope.HasField("part"):
                    decoded += yield from self._add_part(envelope)
                else:
                    decoded.append((yield from frames.decode(envelope, is_large=is_large)))
            for message in decoded:
                if isinstance(message, messages.Formed):
                    yield from index(message.roster)
            self._runner.submit(Received(self._number, tuple(filter(None, decoded))))

    def _add_part(self, envelope: Envelope) -> Steps[list[Message | None]]:
        body, decoded = self._parts[envelope.queue], []
        body += envelope.part.data
        if len(body) > MAX_FRAME_BYTES:
            raise ValueError(f"a message in parts is past the limit of {MAX_FRAME_BYTES} bytes")
        if envelope.part.is_last:
            del self._parts[envelope.queue]
            for whole in (yield from frames.parse(memoryview(body))):
                decoded.append((yield from frames.decode(whole, is_large=True)))
        return decoded

    def _on_handled(self, future: asyncio.Future[None]) -> None:
        self._unhandled_bytes -= self._unhandled.pop(future)
        self._has_progressed.set()
        if not future.cancelled() and (error := future.exception()):
            self._error = error
            self.stream.close()

    async def _wait_for_handlers(self, limit: int) -> None:
        while self._unhandled_bytes > limit and not self._error:
            self._has_progressed.clear()
            await self._has_progressed.wait()
        if self._error:
            raise self._error


def _items(message: Message) -> int:
    match message:
        case messages.Want() | messages.Hold():
            return 1 + len(message.regions)
        case messages.Publish():
            return 1 + len(message.add) + len(message.remove)
        case _:
            return 1
