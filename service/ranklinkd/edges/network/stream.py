"""The framing of a connection between daemons."""

import asyncio
import struct
from collections.abc import Callable

from ranklinkd.peers.frames import Framer
from ranklinkd.peers.handshake import MAX_GREETING_BYTES, Handshake, Refused

_LENGTH = struct.Struct(">I")
_PART_BYTES = 64 << 10


class Stream:
    """Length-prefixed frames on a TCP connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self.writer = writer

    def write(self, *frame: bytes) -> None:
        """Writes one frame, given in pieces."""
        if (length := sum(map(len, frame))) and not self.writer.is_closing():
            parts = [_LENGTH.pack(length), *frame]
            self.writer.writelines(parts if length > _PART_BYTES else [b"".join(parts)])

    async def read(self, limit: int, on_part: Callable[[], None] = lambda: None) -> bytearray:
        """Raises EOFError, OSError or ValueError."""
        (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        if length > limit:
            raise ValueError(f"a frame of {length} bytes is past the limit of {limit}")
        frame = bytearray()
        while left := length - len(frame):
            frame += await self._reader.readexactly(min(left, _PART_BYTES))
            on_part()
        return frame

    async def run_handshake(self, handshake: Handshake) -> Framer:
        """Raises Refused, besides what `read` does."""
        self.write(handshake.start())
        while handshake.framer is None:
            try:
                self.write(handshake.receive(bytes(await self.read(MAX_GREETING_BYTES))))
            except Refused as refused:
                self.write(refused.reply)
                raise
        return handshake.framer

    async def wait_for_hang_up(self) -> None:
        """Closing first could drop what is still buffered."""
        await self._reader.read(1)

    def close(self) -> None:
        # A plain close would wait, without limit, for a stalled peer to take what is buffered.
        if self.writer.transport.get_write_buffer_size():
            self.writer.transport.abort()
        else:
            self.writer.close()
