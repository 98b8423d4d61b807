"""One link's traffic. Jobs take turns at both ends, so that one's flood holds up no other's."""

import asyncio
from collections import OrderedDict, defaultdict, deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import structlog

from ranklinkd.core.records import messages
from ranklinkd.core.records.events import Congested, Received
from ranklinkd.core.records.messages import Message
from ranklinkd.core.work import Steps, chunks
from ranklinkd.edges.network.stream import Stream
from ranklinkd.edges.runtime.runner import Runner
from ranklinkd.peers import frames
from ranklinkd.peers.frames import LARGEST_FRAME, MAC_BYTES, Framer
from ranklinkd.peers.handshake import Handshake
from ranklinkd.peers.v1.peers_pb2 import Envelope
from ranklinkd.wire import pieces

# A daemon of an earlier release acts on a whole frame before it serves anyone else.
_BATCH_BYTES = 8 << 10
_LARGE_BYTES = 64 << 10
_STEPS_PER_FRAME = 64
_MESSAGES_PER_STEP = 8
# A job's work pauses while it has this many messages and regions to send, until half have gone.
_CONGESTED_ITEMS = 1 << 14
# Frames are read ahead, or one job's would keep another's waiting in the socket.
_MOST_UNHANDLED_BYTES = 32 << 20
# All links together get one user's share of the turns.
_OWNER = "links"

_Encoded = Generator[list[bytes] | None, None, None]
_log = structlog.get_logger()


@dataclass(slots=True)
class _Outbox:
    waiting: deque[Message] = field(default_factory=deque)
    items: int = 0
    is_congested: bool = False
    encoded: _Encoded = field(init=False)


class Link:
    def __init__(
        self, runner: Runner, number: int, stream: Stream, framer: Framer, handshake: Handshake
    ) -> None:
        self.stream = stream
        self.key = handshake.key
        self._takes_parts = handshake.peer.takes_parts
        self._parts: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._runner = runner
        self._number = number
        self._framer = framer
        self._outboxes: OrderedDict[str, _Outbox] = OrderedDict()
        self._has_mail = asyncio.Event()
        self._unhandled: dict[asyncio.Future[None], int] = {}
        self._unhandled_bytes = 0
        self._has_progressed = asyncio.Event()
        self._fault: BaseException | None = None

    def send(self, message: Message, queue: str) -> None:
        if (outbox := self._outboxes.get(queue)) is None:
            outbox = self._outboxes[queue] = _Outbox()
            outbox.encoded = self._drain(queue, outbox)
        outbox.waiting.append(message)
        outbox.items += _items(message)
        self._has_mail.set()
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
        """Until it is cancelled, or the connection breaks."""
        with suppress(OSError):
            while await self._has_mail.wait() and not self.stream.writer.is_closing():
                frame = await self._runner.scheduler.start(
                    _OWNER, (self, "write"), self._next_frame()
                )
                self.stream.write(*frame)
                await self.stream.writer.drain()
                if not self._outboxes:
                    self._has_mail.clear()

    def _next_frame(self) -> Steps[list[bytes]]:
        """Takes from the job that has waited longest, and from the next if there is room."""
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
        """Each step gives what is ready to go, if anything."""
        while outbox.waiting:
            message = outbox.waiting[0]
            encoded = yield from frames.encode(message, queue)
            if (size := pieces.size(encoded)) > LARGEST_FRAME - MAC_BYTES - _BATCH_BYTES:
                # The peer would close the link, which other jobs share.
                _log.warning("a message is too large", kind=type(message).__name__, size=size)
                encoded = []
            elif size > _LARGE_BYTES and self._takes_parts:
                yield from frames.in_parts(encoded, queue)
                encoded = []
            outbox.items -= _items(outbox.waiting.popleft())
            if not outbox.waiting:
                # It has a reference to the outbox.
                del self._outboxes[queue], outbox.encoded
            if outbox.items <= _CONGESTED_ITEMS // 2:
                self._set_congested(queue, outbox, False)
            yield encoded

    async def read(self) -> None:
        """Until the connection ends. Raises ValueError if the peer breaks the protocol."""
        scheduler = self._runner.scheduler
        with suppress(EOFError, OSError):
            while True:
                # A large frame on a slow network is not silence.
                frame = await self.stream.read(LARGEST_FRAME, self._on_part)
                opening = self._framer.open(memoryview(frame))
                self._sort(await scheduler.start(_OWNER, (self, "read"), opening), len(frame))
                del frame
                await self._catch_up(_MOST_UNHANDLED_BYTES)
        await self._catch_up(0)

    def _on_part(self) -> None:
        self._runner.submit(Received(self._number, ()))

    def _sort(self, envelopes: Sequence[Envelope], size: int) -> None:
        queues = defaultdict(list)
        for envelope in envelopes:
            queues[envelope.queue].append(envelope)
        for queue, listed in queues.items():
            steps = self._handle(listed, is_large=size > _LARGE_BYTES)
            future = self._runner.scheduler.start(_OWNER, (self, "handle", queue), steps)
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
            self._runner.submit(Received(self._number, tuple(filter(None, decoded))))

    def _add_part(self, envelope: Envelope) -> Steps[list[Message | None]]:
        body, decoded = self._parts[envelope.queue], []
        body += envelope.part.data
        if len(body) > LARGEST_FRAME:
            raise ValueError(f"a message in parts is past the limit of {LARGEST_FRAME} bytes")
        if envelope.part.is_last:
            del self._parts[envelope.queue]
            for whole in (yield from frames.parse(memoryview(body))):
                decoded.append((yield from frames.decode(whole, is_large=True)))
        return decoded

    def _on_handled(self, future: asyncio.Future[None]) -> None:
        self._unhandled_bytes -= self._unhandled.pop(future)
        self._has_progressed.set()
        if not future.cancelled() and (fault := future.exception()):
            self._fault = fault
            self.stream.close()

    async def _catch_up(self, most: int) -> None:
        while self._unhandled_bytes > most and not self._fault:
            self._has_progressed.clear()
            await self._has_progressed.wait()
        if self._fault:
            raise self._fault


def _items(message: Message) -> int:
    match message:
        case messages.Want() | messages.Hold():
            return 1 + len(message.regions)
        case messages.Publish():
            return 1 + len(message.add) + len(message.remove)
        case _:
            return 1
