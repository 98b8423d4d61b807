"""A rank that makes the calls that it is sent, and reports how each ended. It checks no data."""

import asyncio
import os
import pickle
import random
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Client

import ranklink
from tests.chaos.calls import Failure, Handle, Outcome, Style
from tests.tools.patience import PATIENCE
from tests.tools.resets import reset_any, resetting

_MAX_MOMENT_SECONDS = 0.002


def serve(address, async_ranks):
    asyncio.run(_serve(address, async_ranks))


async def _serve(address, async_ranks):
    rank = int(os.environ["RANK"])
    group = await _done((ranklink.aio if rank in async_ranks else ranklink).init())
    # The test may send more calls before it reads a report, so reports must not block this thread.
    with Client(address) as test, ThreadPoolExecutor(1) as reporter:
        test.send(rank)
        player = _Player(group)
        while (calls := test.recv()) is not None:
            reporter.submit(test.send_bytes, pickle.dumps(await player.play(calls)))
    await _done(player.group.close())


async def _done(result):
    """Lets one program drive both the blocking and the asyncio API."""
    return await result if isinstance(result, Coroutine) else result


class _Process:
    def start_resets(self, seed):
        self._resets = ExitStack()
        reset_any(random.Random(seed))
        self._resets.enter_context(resetting(seed))

    def stop_resets(self):
        self._resets.close()


class _Player:
    def __init__(self, group):
        self._handles = {"job": group, "first": group, "process": _Process()}
        self._failures = {}
        """For each handle that a call did not make, why."""
        self._random = random.Random(group.rank)

    @property
    def group(self):
        return self._handles["job"]

    async def play(self, calls):
        outcomes = [await self._make(call) for call in calls]
        for number, call in enumerate(calls):
            if call.style is Style.WORK and not outcomes[number].failure:
                outcomes[number] = await self._finish(outcomes[number].result)
        for call, outcome in zip(calls, outcomes, strict=True):
            outcome.args = call.args
        return outcomes

    async def _make(self, call):
        given = (*call.args, *call.options.get("memory", ()))
        for name in (call.on, *(each.name for each in given if isinstance(each, Handle))):
            if name in self._failures:
                outcome = Outcome(failure=self._failures[name])
                break
        else:
            outcome = await _outcome(self._call(call))
        if call.keep and outcome.failure:
            self._failures[call.keep] = outcome.failure
        elif call.keep:
            self._handles[call.keep], outcome.result = outcome.result, None
        return outcome

    async def _call(self, call):
        method = getattr(self._handles[call.on], call.method)
        args = self._resolve(call.args)
        options = {name: self._resolve(value) for name, value in call.options.items()}
        match call.style:
            case Style.PLAIN:
                return await _done(method(*args, **options))
            case Style.WORK:
                return method(*args, **options, async_op=True)
            case Style.POLLED:
                return await self._poll(method(*args, **options, async_op=True).wait)
            case Style.TIMED_OUT:
                return await self._poll(lambda timeout: method(*args, **options, timeout=timeout))
        for _ in _attempts():
            task = asyncio.ensure_future(method(*args, **options))
            await asyncio.sleep(self._moment())
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()
        raise AssertionError(f"{call} has never ended")

    async def _poll(self, attempt):
        for _ in _attempts():
            try:
                return await _done(attempt(timeout=self._moment()))
            except ranklink.Timeout:
                continue
        raise AssertionError(f"{attempt} has never ended")

    async def _finish(self, work):
        """An operation ends once, so a second wait tells the same story."""
        first, again = [await _outcome(self._wait(work)) for _ in range(2)]
        assert work.done(), first
        assert first == again
        return first

    async def _wait(self, work):
        return await _done(work.wait())

    def _moment(self):
        return _MAX_MOMENT_SECONDS * self._random.random() ** 4 + 1e-6

    def _resolve(self, value):
        if isinstance(value, list | tuple):
            return [self._resolve(each) for each in value]
        return self._handles[value.name] if isinstance(value, Handle) else value


def _attempts():
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        yield


async def _outcome(action):
    try:
        return Outcome(await action)
    except ranklink.Error as error:
        kind = type(error).__name__
        return Outcome(failure=Failure(kind, str(error.cause), tuple(error.ranks), str(error)))
