"""The framing of a connection between daemons."""

import asyncio
import struct
from collections.abc import Callable

from ranklink.errors import Error
from ranklink.tls import TlsCodec
from ranklinkd.peers.frames import Framer
from ranklinkd.peers.handshake import MAX_GREETING_BYTES, Handshake, Refused

_LENGTH = struct.Struct(">I")
_PART_BYTES = 64 << 10


class Stream:
    """Length-prefixed frames on a TCP connection, inside TLS if either daemon asks for that."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self.writer = writer
        self._tls: TlsCodec | None = None
        self._plaintext = bytearray()

    def write(self, *frame: bytes) -> None:
        """Writes one frame, given in pieces."""
        if (length := sum(map(len, frame))) and not self.writer.is_closing():
            parts = [_LENGTH.pack(length), *frame]
            if length <= _PART_BYTES:
                parts = [b"".join(parts)]
            self.writer.writelines(list(map(self._tls.encrypt, parts)) if self._tls else parts)

    async def read(self, limit: int, on_part: Callable[[], None] = lambda: None) -> bytearray:
        """Raises EOFError, OSError or ValueError."""
        (length,) = _LENGTH.unpack(await self._read_exactly(_LENGTH.size))
        if length > limit:
            raise ValueError(f"a frame of {length} bytes is past the limit of {limit}")
        frame = bytearray()
        while left := length - len(frame):
            frame += await self._read_exactly(min(left, _PART_BYTES))
            on_part()
        return frame

    async def _read_exactly(self, size: int) -> bytes | bytearray:
        if self._tls is None:
            return await self._reader.readexactly(size)
        while len(self._plaintext) < size:
            await self._decrypt_more(self._tls)
        data = self._plaintext[:size]
        del self._plaintext[:size]
        return data

    async def _decrypt_more(self, tls: TlsCodec) -> None:
        if not (ciphertext := await self._reader.read(_PART_BYTES)):
            raise EOFError
        try:
            self._plaintext += tls.decrypt(ciphertext)
        except Error as error:
            raise ValueError(str(error)) from None

    async def _start_tls(self, tls: TlsCodec) -> None:
        self.writer.write(tls.encrypt(b""))
        while not tls.is_established:
            await self._decrypt_more(tls)
            self.writer.write(tls.encrypt(b""))
        self._tls = tls

    async def run_handshake(self, handshake: Handshake) -> Framer:
        """Raises Refused, besides what `read` does."""
        self.write(handshake.start())
        while handshake.framer is None:
            try:
                self.write(handshake.receive(bytes(await self.read(MAX_GREETING_BYTES))))
            except Refused as refused:
                self.write(refused.reply)
                raise
        if handshake.is_encrypted:
            await self._start_tls(handshake.start_tls())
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
