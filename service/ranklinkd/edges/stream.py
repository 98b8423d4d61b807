"""A connection to another daemon."""

import asyncio
import struct

from ranklinkd.peers.frames import Framer
from ranklinkd.peers.handshake import LARGEST_GREETING, Handshake, Refused

_LENGTH = struct.Struct(">I")


class Stream:
    """Length-prefixed frames on a TCP connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self.writer = writer

    def write(self, frame: bytes) -> None:
        if frame and not self.writer.is_closing():
            self.writer.write(_LENGTH.pack(len(frame)) + frame)

    async def read(self, limit: int) -> bytes:
        """Raises EOFError, OSError or ValueError."""
        (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        if length > limit:
            raise ValueError(f"a frame of {length} bytes is past the limit of {limit}")
        return await self._reader.readexactly(length)

    async def shake(self, handshake: Handshake) -> Framer:
        """Raises Refused, besides what `read` does."""
        self.write(handshake.start())
        while handshake.framer is None:
            try:
                self.write(handshake.receive(await self.read(LARGEST_GREETING)))
            except Refused as refused:
                self.write(refused.farewell)
                raise
        return handshake.framer

    def close(self) -> None:
        # A plain close would wait, without limit, for a stalled peer to take what is buffered.
        if self.writer.transport.get_write_buffer_size():
            self.writer.transport.abort()
        else:
            self.writer.close()
