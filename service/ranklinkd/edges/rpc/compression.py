"""Inflates compressed requests, up to a limit.

Older releases of gRPC would inflate a request whole, to a thousand times its size, before they
checked the limit. So gRPC is told to pass each request on as it came.
"""

import asyncio
import zlib
from concurrent.futures import ThreadPoolExecutor

SERVER_OPTION = "grpc.per_message_decompression", 0

# gRPC does not say whether a request is compressed, but gzip and zlib start with these bytes. As
# protobuf, the first is invalid, and the second is field 15, which no request has as a number.
_STARTS = b"\x1f", b"\x78"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
# One request at a time, and off the event loop. The thread starts at the first use.
_inflater = ThreadPoolExecutor(1)


async def inflated(data: bytes, max_bytes: int) -> bytes:
    """The first `max_bytes` of a compressed request. Any other request is returned as it is."""
    if not data.startswith(_STARTS):
        return data
    return await asyncio.get_running_loop().run_in_executor(_inflater, _inflate, data, max_bytes)


def _inflate(data: bytes, max_bytes: int) -> bytes:
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        result = stream.decompress(data, max_bytes)
    except zlib.error:
        return data
    return result if stream.eof or len(result) == max_bytes else data
