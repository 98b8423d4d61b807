"""RANKLINK_ENTRY_LOG. It replaces methods on the instance, so it costs nothing when it is off."""

import functools
import inspect
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ranklink import _native
from ranklink._state.job import Job
from ranklink.collectives.schedule import Operation
from ranklink.errors import InvalidArgument
from ranklink.v1.types_pb2 import Channel

_GROUP_CALLS = ("send", "recv", "isend", "irecv", *Operation)
_CHANNEL_CALLS = ("send", "recv", "put", "get", "put_batch", "get_batch", "notify", "wait")
_BUFFERS = ("buffer", "part", "data")
_FORMAT = "%(operation)s %(label)s count=%(count)s dtype=%(dtype)s peer=%(peer)s %(duration).6f s"

_log = logging.getLogger("ranklink.entry")


@dataclass(eq=False, repr=False)
class EntryLog:
    _job: Job
    _is_on: bool

    def install(self, handle: object, channel: Channel | None = None) -> None:
        """`handle` is the user's object for that channel or, with none, for a group."""
        if not self._is_on:
            return
        _log.setLevel(logging.INFO)
        if not _log.hasHandlers():
            _log.addHandler(logging.StreamHandler())
        for name in _CHANNEL_CALLS if channel else _GROUP_CALLS:
            setattr(handle, name, _logged(getattr(handle, name), self._job, channel))


def _logged(method: Callable[..., Any], job: Job, channel: Channel | None) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments, started = signature.bind(*args, **kwargs).arguments, time.monotonic()

        def write(result: object) -> None:
            fields = _describe(method.__name__, job, channel, arguments, result)
            fields["duration"] = time.monotonic() - started
            _log.info(_FORMAT, fields, extra=fields)

        async def awaited(coroutine: Coroutine[Any, Any, Any]) -> Any:
            result = None
            try:
                result = await coroutine
                return result
            finally:
                write(result)

        result = None
        try:
            result = method(*args, **kwargs)
            return awaited(result) if inspect.iscoroutine(result) else result
        finally:
            if not inspect.iscoroutine(result):
                write(result)

    return call


def _describe(
    operation: str, job: Job, channel: Channel | None, arguments: dict[str, Any], result: object
) -> dict[str, object]:
    count, dtype = None, None
    with suppress(InvalidArgument):
        count, dtype = _native.describe(
            next((arguments[n] for n in _BUFFERS if n in arguments), None)
        )
    peer = channel.peer if channel else arguments.get("dst", arguments.get("src"))
    if peer is None and isinstance(result, int):
        peer = result
    if operation.endswith("send"):
        label = f"SendRecv_{job.name}_{job.rank}_{peer}"
    elif operation.endswith("recv"):
        label = f"SendRecv_{job.name}_{'any' if peer is None else peer}_{job.rank}"
    else:
        label = channel.name if channel else f"{operation.title().replace('_', '')}_{job.name}"
    if not label.isprintable():
        label = repr(label)
    return {"operation": operation, "label": label, "count": count, "dtype": dtype, "peer": peer}
