"""Parses each rank table once, however many ranks bring it, and off the event loop."""

import asyncio
from hashlib import sha256

from ranklink.errors import Error
from ranklinkd.topology import RankTable, read_table

_MOST_KEPT = 4


class Tables:
    def __init__(self) -> None:
        self._parsed: dict[bytes, asyncio.Future[RankTable | Error]] = {}

    async def read(self, data: bytes, topology: bytes = b"") -> RankTable:
        digest = sha256(data).digest() + sha256(topology).digest()
        parsed = self._parsed.pop(digest, None)
        if parsed is None:
            parsed = asyncio.get_running_loop().run_in_executor(None, _parse, data, topology)
        self._parsed[digest] = parsed
        if len(self._parsed) > _MOST_KEPT:
            del self._parsed[next(iter(self._parsed))]
        outcome = await asyncio.shield(parsed)
        if isinstance(outcome, Error):
            raise outcome.reworded(str(outcome))
        return outcome


def _parse(data: bytes, topology: bytes) -> RankTable | Error:
    try:
        return read_table(data, topology)
    except Error as error:
        return error.reworded(str(error))
