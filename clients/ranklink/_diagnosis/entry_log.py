"""RANKLINK_ENTRY_LOG. It replaces methods on the instance, so it costs nothing when it is off."""

import functools
import inspect
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from ranklink import _native
from ranklink._channels.end import End
from ranklink._session.member import Member
from ranklink.collectives.schedule import Operation
from ranklink.errors import InvalidArgument

_GROUP_CALLS = ("send", "recv", "isend", "irecv", *Operation)
_CHANNEL_CALLS = ("send", "recv", "put", "get", "put_batch", "get_batch", "notify", "wait")
_BUFFERS = ("buffer", "part", "data")
_FORMAT = "%(operation)s %(label)s count=%(count)s dtype=%(dtype)s peer=%(peer)s %(duration).6f s"

_log = logging.getLogger("ranklink.entry")


def install(handle: object, member: Member, end: End | None = None) -> None:
    if not member.options.entry_log:
        return
    _log.setLevel(logging.INFO)
    if not _log.hasHandlers():
        _log.addHandler(logging.StreamHandler())
    for name in _CHANNEL_CALLS if end else _GROUP_CALLS:
        setattr(handle, name, _logged(getattr(handle, name), member, end))


def _logged(method: Callable[..., Any], member: Member, end: End | None) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments, started = signature.bind(*args, **kwargs).arguments, time.monotonic()

        def write(result: object) -> None:
            fields = _describe(method.__name__, member, end, arguments, result)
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
    operation: str, member: Member, end: End | None, arguments: dict[str, Any], result: object
) -> dict[str, object]:
    count, dtype = None, None
    with suppress(InvalidArgument):
        count, dtype = _native.describe(
            next((arguments[n] for n in _BUFFERS if n in arguments), None)
        )
    peer = end.info.peer if end else arguments.get("dst", arguments.get("src"))
    if peer is None and isinstance(result, int):
        peer = result
    if operation.endswith("send"):
        label = f"SendRecv_{member.name}_{member.rank}_{peer}"
    elif operation.endswith("recv"):
        label = f"SendRecv_{member.name}_{'any' if peer is None else peer}_{member.rank}"
    else:
        label = end.info.name if end else f"{operation.title().replace('_', '')}_{member.name}"
    if not label.isprintable():
        label = repr(label)
    return {"operation": operation, "label": label, "count": count, "dtype": dtype, "peer": peer}
