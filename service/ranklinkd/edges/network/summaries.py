"""After a check's handshake, the dialler may ask for the node's summary: one frame each way."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from ranklink.v1.node_pb2 import NodeSummary
from ranklinkd.core.records.values import Viewer
from ranklinkd.core.work import finish
from ranklinkd.edges.network.stream import Stream
from ranklinkd.peers.frames import Framer
from ranklinkd.peers.v1.peers_pb2 import SummaryRequest

M = TypeVar("M", bound=Message)
Summarize = Callable[[Viewer], Awaitable[NodeSummary]]

_MAX_BYTES = 1 << 20


async def ask(stream: Stream, framer: Framer, viewer: Viewer) -> NodeSummary:
    """Raises EOFError, OSError or ValueError."""
    _write(stream, framer, SummaryRequest(uid=viewer.uid or 0, sees_all=viewer.sees_all))
    return await _read(stream, framer, NodeSummary)


async def answer(stream: Stream, framer: Framer, summarize: Summarize) -> None:
    """Raises the same."""
    request = await _read(stream, framer, SummaryRequest)
    _write(stream, framer, await summarize(Viewer(request.uid, request.sees_all)))
    await stream.wait_for_hang_up()


def _write(stream: Stream, framer: Framer, message: Message) -> None:
    stream.write(*finish(framer.seal([message.SerializeToString()])))


async def _read(stream: Stream, framer: Framer, kind: type[M]) -> M:
    body = finish(framer.verify(memoryview(await stream.read(_MAX_BYTES))))
    try:
        return kind.FromString(bytes(body))
    except DecodeError as error:
        raise ValueError("a frame is malformed") from error
