"""A call that is cancelled, interrupted or timed out leaves its message or notify for the next."""

import asyncio
import signal
import time
import traceback
from contextlib import suppress
from functools import partial
from random import Random

import numpy as np

import ranklink
from tests.tools.daemons import eventually
from tests.tools.inside import pattern, raises

# Eager everywhere, eager only on TCP, and offered everywhere.
SIZES = (8, 100_000, 300_000)


def in_asyncio(function):
    async def main():
        async with ranklink.aio.init() as group:
            return await function(group)

    return lambda: asyncio.run(main())


def numbered(number):
    return np.full(SIZES[number % 3] // 8, number + 1)


async def cancel_when(condition, call):
    """The loop does not run meanwhile, so the call cannot return first."""
    task = asyncio.create_task(call)
    await asyncio.sleep(0)
    while not condition():
        time.sleep(0)
    task.cancel()
    with raises(asyncio.CancelledError):
        await task


async def persist(call, patience):
    while True:
        with suppress(TimeoutError):
            return await asyncio.wait_for(call(), patience())


def test_a_loop_of_wait_for_loses_nothing(launch, shrink, repeats):
    count = repeats(300, 2000) // shrink

    async def rank(group):
        channel = await group.create_channel(1 - group.rank, "t")
        patience = partial(Random(group.rank).uniform, 0, 0.001)
        for number in range(count):
            if group.rank == 0:
                for send in (partial(group.send, dst=1), channel.send):
                    await send(numbered(number))
                    time.sleep(patience())
                await channel.notify(5)
                continue
            for recv in (partial(group.recv, src=None if number % 2 else 0), channel.recv):
                inbox = np.zeros_like(numbered(number))
                await persist(partial(recv, inbox), patience)
                assert (inbox == number + 1).all()
            await persist(partial(channel.wait, 5), patience)
        await group.barrier()
        with raises(ranklink.Timeout):
            await channel.wait(5, timeout=0)
        await group.barrier()

    launch(in_asyncio(rank))


def test_calls_that_are_cancelled_after_the_arrival_keep_the_order(launch, flags):
    async def rank(group):
        channel = await group.create_channel(1 - group.rank, "t")
        await group.barrier()
        if group.rank == 0:
            flags.wait("posted")
            for number in (1, 2, 3):
                await group.send(np.array([number]), 1)
            await channel.notify(2)
            await channel.send(b"x")
            return await group.barrier()
        inboxes = np.zeros((3, 1), np.int64)
        last = channel.recv(bytearray(1), async_op=True)
        calls = [group.recv(inboxes[0], 0), group.recv(inboxes[1]), channel.wait(2)]
        tasks = [asyncio.create_task(call) for call in calls]
        await asyncio.sleep(0)
        flags.set("posted")
        eventually(lambda: last.done() and inboxes[1])
        for task in reversed(tasks):
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)
        inboxes[:] = 0
        assert [await group.recv(inbox) for inbox in inboxes] == [0, 0, 0]
        await channel.wait(2, timeout=0)
        await group.barrier()
        return inboxes.ravel().tolist()

    assert launch(in_asyncio(rank))[1] == [1, 2, 3]


def test_a_large_receive_that_is_cancelled_half_way_frees_its_buffer(launch, flags, shrink):
    data = partial(pattern, (32 << 20) // shrink)

    async def rank(group):
        await group.barrier()
        if group.rank == 0:
            flags.wait("posted")
            for seed in (1, 2):
                await group.send(data(seed), 1)
            return await group.barrier()
        given_up, inbox = np.zeros_like(data()), np.zeros_like(data())

        def has_begun():
            flags.set("posted")
            return given_up[:16].any()

        await cancel_when(has_begun, group.recv(given_up, 0))
        given_up[:] = 0
        for seed in (1, 2):
            await group.recv(inbox, 0)
            assert np.array_equal(inbox, data(seed))
        await group.barrier()
        return bool(given_up.any())

    assert launch(in_asyncio(rank))[1] is False


def test_a_large_receive_that_times_out_half_way_can_be_retried(launch, shrink):
    data = partial(pattern, (32 << 20) // shrink)

    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        if group.rank == 0:
            sending = channel.send(data(), async_op=True)
            channel.notify(0)
            return sending.wait()
        channel.wait(0)
        inbox = np.zeros_like(data())
        with suppress(ranklink.Timeout):
            channel.recv(inbox, timeout=0)
            return np.array_equal(inbox, data())
        inbox[:] = 0
        channel.recv(inbox)
        return np.array_equal(inbox, data())

    assert launch(rank)[1]


class Interruptions:
    """Raises KeyboardInterrupt at random points inside the library, at most once in a call."""

    def __init__(self, *methods):
        self.count = 0
        self._codes = {method.__code__ for method in methods}
        self._is_armed = False
        self._random = Random(1)
        signal.signal(signal.SIGALRM, self._handle)

    def _handle(self, _number, frame):
        is_inside = any(each.f_code in self._codes for each, _ in traceback.walk_stack(frame))
        if self._is_armed and is_inside and self._random.random() < 0.7:
            self._is_armed = False
            self.count += 1
            raise KeyboardInterrupt

    def persist(self, call):
        while True:
            self._is_armed = True
            signal.setitimer(signal.ITIMER_REAL, 10 ** self._random.uniform(-6, -3), 0.002)
            try:
                return call()
            except KeyboardInterrupt:
                pass
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)


def test_ctrl_c_at_any_point_of_a_blocking_call_loses_nothing(launch, shrink, repeats):
    count = repeats(300, 5000) // shrink

    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        group.barrier()
        ctrl_c = Interruptions(ranklink.Group.recv, ranklink.Channel.recv, ranklink.Channel.wait)
        for number in range(count):
            if group.rank == 0:
                group.send(numbered(number), 1)
                channel.send(numbered(number))
                time.sleep(0.002 * (number % 4 == 0))
                channel.notify(5)
                continue
            for recv in (partial(group.recv, src=None if number % 2 else 0), channel.recv):
                inbox = np.zeros_like(numbered(number))
                ctrl_c.persist(partial(recv, inbox))
                assert (inbox == number + 1).all()
            ctrl_c.persist(partial(channel.wait, 5))
        group.barrier()
        with raises(ranklink.Timeout):
            channel.wait(5, timeout=0)
        group.barrier()
        return ctrl_c.count

    assert launch(rank)[1] > 0
