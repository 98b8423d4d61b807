"""One implementation for blocking and asyncio callers.

Anything that may wait is a generator of `Steps`. It yields what it waits for and until when, and
checks its condition again when it is resumed. `run` drives it by blocking and `run_async` by
awaiting. Both throw an interruption into it, so that it can clean up.
"""

import asyncio
import math
import select
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar, cast

T = TypeVar("T")

# A Unix signal that lands on another thread does not end a wait, so no wait blocks for longer.
_SLICE = 0.05
_FIRST_POLL = 0.00005
_MAX_POLL_PAUSE = 0.01


class Waitable(Protocol):
    def block(self, seconds: float) -> None: ...

    async def wait(self, deadline: float) -> None: ...


Steps = Generator[tuple[Waitable, float], None, T]


def run(steps: Steps[T]) -> T:
    try:
        waitable, deadline = next(steps)
        while True:
            try:
                waitable.block(min(max(deadline - time.monotonic(), 0), _SLICE))
            except BaseException as interruption:
                waitable, deadline = steps.throw(interruption)
            else:
                waitable, deadline = next(steps)
    except StopIteration as stop:
        return cast(T, stop.value)
    finally:
        steps.close()


async def run_async(steps: Steps[T]) -> T:
    try:
        waitable, deadline = next(steps)
        while True:
            try:
                await waitable.wait(deadline)
            except asyncio.CancelledError as interruption:
                waitable, deadline = steps.throw(interruption)
            else:
                waitable, deadline = next(steps)
    except StopIteration as stop:
        return cast(T, stop.value)
    finally:
        steps.close()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def _resolved(future: asyncio.Future[None], deadline: float) -> None:
    """Not asyncio.timeout, which before Python 3.11.3 re-cancels a task that is cleaning up."""
    if deadline == math.inf:
        return await future
    timer = future.get_loop().call_later(deadline - time.monotonic(), _resolve, future)
    try:
        await future
    finally:
        timer.cancel()


class Signal:
    """An event that any thread may set, and that both threads and asyncio tasks can wait for."""

    def __init__(self) -> None:
        self.is_set = False
        self._wakers: set[Callable[[], None]] = set()

    def set(self) -> None:
        self.is_set = True
        for wake in self._wakers.copy():
            # The waiter's event loop may have closed, or a second `set` have released its lock.
            with suppress(RuntimeError):
                wake()

    def block(self, seconds: float) -> None:
        lock = threading.Lock()
        lock.acquire()
        self._wakers.add(lock.release)
        try:
            if not self.is_set:
                lock.acquire(timeout=seconds)
        finally:
            self._wakers.discard(lock.release)

    async def wait(self, deadline: float) -> None:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        wake = cast(Callable[[], None], partial(loop.call_soon_threadsafe, _resolve, future))
        self._wakers.add(wake)
        try:
            if not self.is_set:
                await _resolved(future, deadline)
        finally:
            self._wakers.discard(wake)


class Changes:
    """Lets steps wait for a condition on state that another thread changes."""

    def __init__(self) -> None:
        self._waiters: set[Signal] = set()

    def announce(self) -> None:
        for signal in self._waiters.copy():
            signal.set()

    def until(self, condition: Callable[[], object], deadline: float) -> Steps[bool]:
        while True:
            signal = Signal()
            try:
                self._waiters.add(signal)
                if condition():
                    return True
                if time.monotonic() >= deadline:
                    return False
                yield signal, deadline
            finally:
                self._waiters.discard(signal)


class _Readable:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def poll(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def block(self, seconds: float) -> None:
        self.poll(seconds)

    async def wait(self, deadline: float) -> None:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        loop.add_reader(self._descriptor, _resolve, future)
        try:
            await _resolved(future, deadline)
        finally:
            loop.remove_reader(self._descriptor)


def readable(descriptor: int, deadline: float) -> Steps[bool]:
    waitable = _Readable(descriptor)
    while not waitable.poll(0):
        if time.monotonic() >= deadline:
            return False
        yield waitable, deadline
    return True


def until_set(signal: Signal, deadline: float) -> Steps[bool]:
    while not signal.is_set and time.monotonic() < deadline:
        yield signal, deadline
    return signal.is_set


def pause(seconds: float) -> Steps[None]:
    yield from until_set(Signal(), time.monotonic() + seconds)


def poll(condition: Callable[[], bool], deadline: float) -> Steps[bool]:
    """For conditions that nothing announces, and that are rarely false for long."""
    interval = _FIRST_POLL
    while not condition():
        if time.monotonic() >= deadline:
            return False
        yield from pause(interval)
        interval = min(2 * interval, _MAX_POLL_PAUSE)
    return True
