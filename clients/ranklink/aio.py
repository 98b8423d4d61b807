"""The same API for asyncio programs: every call that can wait is awaited."""

import functools
from collections.abc import Callable, Coroutine, Generator, Iterable
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, cast

from ranklink import channel, group, plan, work
from ranklink._async.steps import run_async
from ranklink._base import faults
from ranklink._channels.end import End, RemoteRegion
from ranklink._config import options as _options
from ranklink._lifecycle.join import join
from ranklink._lifecycle.member import Member
from ranklink._ops import regrouping
from ranklink._ops.communicator import Communicator
from ranklink._ops.running_transfer import Transfer
from ranklink.pair import BaseEndpointPair, open_ends
from ranklink.region import BaseRegion
from ranklink.spec import ChannelSpec

P = ParamSpec("P")

__all__ = ["Channel", "EndpointPair", "Group", "Plan", "Region", "Work", "init"]


class Work(work.BaseWork):
    """An operation in flight. Await it, or await `wait` to give a time-out."""

    async def wait(self, timeout: float | None = None) -> int | None:
        return await run_async(self._operation.join(timeout))


def _started(
    method: Callable[Concatenate[Any, P], work.Work],
) -> Callable[Concatenate[Any, P], Work]:
    """Adapts a blocking handle's method that only starts an operation."""

    @functools.wraps(method)
    def start(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Work:
        return Work(method(self._blocking, *args, **kwargs)._operation)

    return start


def _awaited(method: Callable[Concatenate[Any, P], Any]) -> Callable[Concatenate[Any, P], Any]:
    """Adapts a blocking handle's transfer. The result is a coroutine, or with `async_op` a Work."""
    start = cast(Callable[..., Work], _started(method))

    async def finish(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        operation = start(self, *args, **kwargs | {"async_op": True})._operation
        if not isinstance(operation, Transfer):
            return await run_async(operation.join(None))
        try:
            return await run_async(operation.finish())
        except BaseException:
            operation.pending.undo()
            raise

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return (
            start(self, *args, **kwargs) if kwargs.get("async_op") else finish(self, args, kwargs)
        )

    return call


class Region(BaseRegion):
    """As `ranklink.Region`."""

    async def close(self, *, timeout: float | None = None) -> None:
        await run_async(self._member.publisher.close(self._registration, timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Channel(channel.BaseChannel):
    """As `ranklink.Channel`."""

    def __init__(self, member: Member, end: End, reused: bool) -> None:
        super().__init__(member, end, reused)
        self._blocking = channel.Channel(member, end, reused)
        member.entry_log.install(self, end.info)

    async def update_mem(
        self,
        add: Iterable[BaseRegion] = (),
        remove: Iterable[BaseRegion | str] = (),
        *,
        timeout: float | None = None,
    ) -> None:
        await run_async(self._update_mem(add, remove, timeout))

    async def remote(self, name: str, *, timeout: float | None = None) -> RemoteRegion:
        return await run_async(self._member.publisher.remote(self._end, name, timeout))

    async def destroy(self, *, timeout: float | None = None) -> None:
        await run_async(self._destroy(timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, _kind: object, raised: BaseException | None, _traceback: object
    ) -> None:
        await run_async(self._destroy(None, after_failure=faults.is_failure(raised)))

    send = _awaited(channel.Channel.send)
    recv = _awaited(channel.Channel.recv)
    put = _awaited(channel.Channel.put)
    get = _awaited(channel.Channel.get)
    put_batch = _awaited(channel.Channel.put_batch)
    get_batch = _awaited(channel.Channel.get_batch)
    notify = _awaited(channel.Channel.notify)
    wait = _awaited(channel.Channel.wait)


class EndpointPair(BaseEndpointPair[Channel]):
    """As `ranklink.EndpointPair`."""

    async def close(self, *, timeout: float | None = None) -> None:
        await run_async(self._close(timeout))


class Plan(plan.BasePlan):
    """As `ranklink.Plan`."""

    async def __aenter__(self) -> Self:
        self._begin()
        return self

    async def __aexit__(
        self, _kind: object, raised: BaseException | None, _traceback: object
    ) -> None:
        await run_async(self._end(raised))

    def run(self, *, timeout: float | None = None, async_op: bool = False) -> Any:
        def start() -> Transfer:
            started = self._start(timeout, async_op=True)
            assert started
            return started

        async def finish() -> None:
            await run_async(start().finish())

        return Work(start()) if async_op else finish()


class Group(group.BaseGroup):
    """As `ranklink.Group`."""

    def __init__(self, communicator: Communicator) -> None:
        super().__init__(communicator)
        self._blocking = group.Group(communicator)
        communicator.handle = self
        self._member.entry_log.install(self)

    def new_group(self, ranks: Iterable[int], name: str | None = None) -> "Group":
        return Group(self._communicator.subgroup(ranks, name))

    async def agree(self, flag: bool, *, timeout: float | None = None) -> bool:
        return await run_async(regrouping.agree(self._communicator, flag, timeout))

    async def shrink(self, exclude: Iterable[int] = (), *, timeout: float | None = None) -> "Group":
        return Group(await run_async(regrouping.shrink(self._communicator, exclude, timeout)))

    async def recover(self, *, timeout: float | None = None) -> "Group":
        return Group(await run_async(regrouping.recover(self._communicator, timeout)))

    def capture(self, scratch: object = None) -> Plan:
        return Plan(self._communicator, scratch)

    def _handle(self, end: End, reused: bool) -> Channel:
        handle = Channel(self._member, end, reused)
        handle.peer = self._communicator.rank_in_group(handle.peer)
        return handle

    async def close(self, *, timeout: float | None = None) -> None:
        await run_async(self._close(timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await run_async(self._exit(None, raised))

    def register(self, buffer: object, name: str) -> Region:
        return Region(self._member, self._member.regions.register(buffer, name))

    def allocate(self, nbytes: int, name: str) -> Region:
        return Region(self._member, self._member.regions.allocate(nbytes, name))

    async def create_channel(
        self, peer: int, tag: str, *, timeout: float | None = None, **spec: Any
    ) -> Channel:
        """`spec` holds the other fields of a ChannelSpec."""
        return (await self.create_channels([ChannelSpec(peer, tag, **spec)], timeout=timeout))[0]

    async def create_channels(
        self, specs: Iterable[ChannelSpec], *, timeout: float | None = None
    ) -> list[Channel]:
        created = await run_async(self._create(specs, timeout))
        return [self._handle(end, reused) for end, reused in created]

    def endpoint_pairs(self) -> list[EndpointPair]:
        return [EndpointPair(self._member, key, self._handle) for key in open_ends(self._member)]

    send = _awaited(group.Group.send)
    recv = _awaited(group.Group.recv)
    isend = _started(group.Group.isend)
    irecv = _started(group.Group.irecv)
    barrier = _awaited(group.Group.barrier)
    all_reduce = _awaited(group.Group.all_reduce)
    reduce = _awaited(group.Group.reduce)
    broadcast = _awaited(group.Group.broadcast)
    all_gather = _awaited(group.Group.all_gather)
    reduce_scatter = _awaited(group.Group.reduce_scatter)
    gather = _awaited(group.Group.gather)
    scatter = _awaited(group.Group.scatter)
    all_to_all = _awaited(group.Group.all_to_all)


class _Joining(Coroutine[Any, Any, Group]):
    """Serves both `await init()` and `async with init()`."""

    def __init__(self, joining: Coroutine[Any, Any, Group]) -> None:
        self._joining = joining

    def send(self, value: Any) -> Any:
        return self._joining.send(value)

    def throw(self, *arguments: Any) -> Any:
        return self._joining.throw(*arguments)

    def close(self) -> None:
        self._joining.close()

    def __await__(self) -> Generator[Any, None, Group]:
        return self._joining.__await__()

    async def __aenter__(self) -> Group:
        self._group = await self._joining
        return self._group

    async def __aexit__(self, *raised: Any) -> None:
        await self._group.__aexit__(*raised)


def init(**options: Any) -> _Joining:
    """Joins a job from asyncio: `await init()`, or `async with init() as group`.

    It takes the arguments of `ranklink.init`. Its handles have the same methods, and every call
    that can wait is awaited. `register`, `allocate`, `new_group`, `isend`, `irecv` and calls with
    `async_op=True` are not. `capture` takes `async with`. Cancelling a call has the same effect as
    a time-out.
    """

    async def joined() -> Group:
        member = await run_async(join(_options.resolve(**options)))
        return Group(regrouping.first_group(member))

    return _Joining(joined())
