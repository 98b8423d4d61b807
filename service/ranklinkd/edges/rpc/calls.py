"""The calls in flight, and each user's limits on their number, their memory and uploads."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from ranklink.errors import InvalidArgument, Unavailable
from ranklinkd.core.limits import over_quota
from ranklinkd.core.records.values import Caller, user_of
from ranklinkd.core.work import Steps
from ranklinkd.edges.rpc.compression import inflated
from ranklinkd.edges.runtime.runner import Runner
from ranklinkd.edges.runtime.semaphores import KeyedSemaphore

Context = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")
M = TypeVar("M", bound=Message)

# How much of a request gRPC buffers before the daemon reads it.
UNREAD_BYTES = 16 << 10
# gRPC gives a request's size only once it has all of it, so few may be uploading at once.
_UPLOADS_PER_USER = 4
_UPLOAD_SECONDS = 20.0
# A request that should be small is read at once. The short time-out bounds its real size.
_SMALL_SECONDS = 2.0
# A time-out is counted in timer ticks, so that a stall of the daemon is not blamed on a caller.
_TIMEOUT_TICKS = 10
# A call this small is never refused for memory, since it may be the one that would free some.
_FREE_BYTES = 8 << 10


class Call:
    def __init__(self, calls: "Calls", name: str, token: str | None, caller: Caller | None) -> None:
        self._calls = calls
        self.name = name
        self.token = token
        self.user = user_of(caller)
        self.queue: Hashable = caller.session if caller else name
        """Its queue in the scheduler. Callers with no token share one for each method."""
        self.files: dict[str, memoryview] = {}
        """The files that the request carries, by field name."""
        self._held = 0

    def hold(self, nbytes: int) -> None:
        """Counts memory against the user until the call ends. Raises an Error if there is none."""
        limit = self._calls.runner.node.limits.max_bytes_per_user
        if (own := self._held + nbytes) > max(limit, _FREE_BYTES):
            expected = f"at most {limit}, which is the daemon's max_bytes_per_user"
            raise InvalidArgument.of(self.name, "the memory that the call needs", own, expected)
        if (total := self._calls.held[self.user] + nbytes) > limit and own > _FREE_BYTES:
            state = f"that makes {total} bytes for this user's calls"
            raise over_quota("max_bytes_per_user", limit, self.name, state)
        self._calls.held[self.user], self._held = total, own

    def release(self, nbytes: int | None = None) -> None:
        nbytes = self._held if nbytes is None else nbytes
        self._calls.held[self.user] -= nbytes
        self._held -= nbytes

    def drop_files(self) -> None:
        self.release(sum(map(len, self.files.values())))
        self.files.clear()

    async def run(self, steps: Steps[T]) -> T:
        return await self._calls.runner.scheduler.start(self.user, self.queue, steps)


class Calls:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.held: Counter[int | None] = Counter()
        """Bytes, by user."""
        self.pending: Counter[int | None] = Counter()
        self.progress = 0
        self._queues = KeyedSemaphore(1)
        self._uploads = KeyedSemaphore(_UPLOADS_PER_USER)

    def on_progress(self) -> None:
        """Called when gRPC has delivered a call, or sent an answer."""
        self.progress += 1
        self.runner.scheduler.note_grpc_activity()

    def admit(self, call: Call, context: Context, *, is_counted: bool) -> None:
        """Counts the call until gRPC has sent its answer, which a caller can be slow to read."""
        if is_counted:
            total = self.pending[call.user] + 1
            self.runner.node.limits.check_quota(
                "max_pending_per_user", call.name, total, "calls in flight for this user"
            )

        def end(_: object) -> None:
            self.pending[call.user] -= is_counted
            call.release()
            self.on_progress()

        self.pending[call.user] += is_counted
        context.add_done_callback(end)  # type: ignore[arg-type]

    @asynccontextmanager
    async def upload(self, call: Call, context: Context) -> AsyncIterator[bytes | None]:
        """Reads a request that may be large.

        The caller's next upload waits until the block ends.
        """
        async with self._queues.enter(call.queue), self._uploads.enter(call.user):
            yield await self.read(call, context, _UPLOAD_SECONDS)

    async def read(
        self, call: Call, context: Context, seconds: float = _SMALL_SECONDS
    ) -> bytes | None:
        return await _read(call.name, context, self.runner.node.limits.max_message_bytes, seconds)


async def read_small(kind: type[M], context: Context) -> M | None:
    """Reads a health or reflection request, which needs no admission. Raises an Error."""
    name = kind.DESCRIPTOR.name
    if (data := await _read(name, context, UNREAD_BYTES, _SMALL_SECONDS)) is None:
        return None
    if len(data) > UNREAD_BYTES:
        raise InvalidArgument.of(name, "its size", len(data), f"at most {UNREAD_BYTES} bytes")
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidArgument(f"the request is not a {name}") from None


async def _read(name: str, context: Context, max_bytes: int, seconds: float) -> bytes | None:
    """The next request, or None if the caller has no more. Raises Unavailable."""
    loop = asyncio.get_running_loop()
    timer = loop.call_later(seconds / _TIMEOUT_TICKS, lambda: tick(_TIMEOUT_TICKS - 1))

    def tick(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(seconds / _TIMEOUT_TICKS, tick, left - 1)
        else:
            timeout.reschedule(0)

    try:
        async with asyncio.timeout(None) as timeout:
            data = await context.read()
    except TimeoutError:
        message = f"{name}: the request did not arrive within the limit of {seconds:g} s"
        raise Unavailable(f"{message}; send it whole, right after its headers") from None
    finally:
        timer.cancel()
    if not isinstance(data, bytes):
        return None
    request = await inflated(data, max_bytes + 1)
    if request is not data and len(request) > max_bytes:
        # The same status and words as gRPC's, for a request that is too large as it is sent.
        message = f"Received message larger than max ({max_bytes}) once inflated"
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
    return request
