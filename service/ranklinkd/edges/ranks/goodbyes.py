"""Goodbye files, in which ranks record that they left while their daemon was down.

Any user may add a file, but only the daemon can list them. A file's name holds the generation's
random id, so a stranger cannot forge one.
"""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from ranklink.errors import Error, Unavailable
from ranklink.v1.types_pb2 import Fault

_MODE = 0o1733
_MAX_BYTES = 4096
# The daemon reads the files of a running job long before this.
_KEPT_SECONDS = 600.0


class Goodbyes:
    def __init__(self, run_dir: Path) -> None:
        self._directory = run_dir / "goodbyes"
        try:
            self._directory.mkdir(exist_ok=True)
            self._directory.chmod(_MODE)
        except OSError as error:
            raise Unavailable(
                f"cannot use {self._directory}: {error.strerror}; remove it, or change its owner"
            ) from error

    def take(self, generation: str, rank: int, ticket: str) -> Error | None:
        """`ticket` is set for a replacement, which must not get its predecessor's goodbye."""
        # Both come from a rank's Restore call, so they could hold a path.
        if not (generation + ticket).isalnum():
            return None
        path = self._directory / f"{generation}{ticket}-{rank}"
        with suppress(OSError, DecodeError):
            file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fault = Fault.FromString(os.read(file, _MAX_BYTES))
            finally:
                os.close(file)
            if fault.type:
                path.unlink()
                return Error.from_fault(fault)
        return None

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(_KEPT_SECONDS)
            await asyncio.to_thread(self._remove_old)

    def _remove_old(self) -> None:
        with suppress(OSError), os.scandir(self._directory) as entries:
            for entry in entries:
                with suppress(OSError):
                    if time.time() - entry.stat(follow_symlinks=False).st_ctime > _KEPT_SECONDS:
                        Path(entry).unlink()
