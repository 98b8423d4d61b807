import asyncio
import inspect
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest

import ranklink
from ranklink import aio
from ranklink._channels.handshake import Handshakes
from ranklink._ops.running_transfer import Transfer
from tests.tools.daemons import eventually, holdings
from tests.tools.inside import pattern


@pytest.fixture
async def groups(daemon):
    """Both ranks on one event loop, so any call that blocked it would hang the test."""
    options = {"world_size": 2, "job": "aio", "run_dir": daemon.run_dir, "timeout": 30}
    both = await asyncio.gather(*(aio.init(rank=rank, **options) for rank in range(2)))
    yield both
    await asyncio.gather(*(group.close() for group in both))
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_the_whole_api_can_be_awaited(groups, transport):
    async def rank(group):
        peer, inbox = 1 - group.rank, np.empty(3 << 20, np.uint8)
        async with (
            group.allocate(8, "r") as region,
            await group.create_channel(peer, "t", transport=transport) as channel,
        ):
            await channel.update_mem(add=[region])
            await channel.put(b"\x09", await channel.remote("r"), notify=1)
            await channel.wait(1)
            await asyncio.gather(channel.send(pattern(3 << 20, peer)), channel.recv(inbox))
            assert np.array_equal(inbox, pattern(3 << 20, group.rank))
            sending = group.isend(inbox, peer)
            source = await asyncio.create_task(group.recv(np.empty_like(inbox)))
            await sending
            await group.barrier()
            await group.barrier(async_op=True).wait()
            return source, int(region.array()[0]), len(group.endpoint_pairs()) <= 1

    assert await asyncio.gather(*map(rank, groups)) == [(1, 9, True), (0, 9, True)]


async def test_cancelling_withdraws_a_receive_and_a_create(groups, daemon):
    inbox = bytearray(1)
    for call in (groups[0].recv(inbox, 1), groups[0].create_channel(1, "never")):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call, 0.1)
    await asyncio.to_thread(eventually, lambda: all(c["automatic"] for c in daemon.channels()))
    await groups[1].send(b"x", 0)
    later = bytearray(1)
    await groups[0].recv(later, 1)
    assert (inbox, later) == (b"\0", b"x")


async def test_a_work_outlives_a_wait_that_times_out(groups):
    work = groups[0].irecv(bytearray(1))
    with pytest.raises(ranklink.Timeout):
        await work.wait(0.05)
    await groups[1].send(b"x", 0)
    assert await work == 1


async def test_init_is_a_context_manager_that_leaves_nothing_behind(daemon):
    async def job():
        async with aio.init(run_dir=daemon.run_dir) as group:
            await group.barrier()
            return group.rank, group.size

    await job()
    descriptors, _, mappings = holdings()
    assert await job() == (0, 1)
    eventually(lambda: holdings()[0] <= descriptors and holdings()[2] == mappings)


@pytest.mark.parametrize("name", ["Group", "Channel", "Region", "EndpointPair", "Work"])
def test_it_has_every_method_of_the_blocking_api(name):
    def public(kind):
        return {member for member, _ in inspect.getmembers(kind) if not member.startswith("_")}

    assert public(getattr(aio, name)) == public(getattr(ranklink, name))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
async def test_a_create_that_is_cancelled_once_its_peer_has_sent_can_be_repeated(
    groups, transport, monkeypatch
):
    # The peer has its end and this rank's ready byte, but this rank has not read the peer's.
    confirm, held = Handshakes._on_confirmed, []

    def hold_back(handshakes, end):
        held.append((handshakes, end)) if end.info.rank == 0 else confirm(handshakes, end)

    monkeypatch.setattr(Handshakes, "_on_confirmed", hold_back)
    creating = asyncio.create_task(groups[0].create_channel(1, "t", transport=transport))
    theirs = await groups[1].create_channel(0, "t", transport=transport)
    await theirs.send(b"x")
    await asyncio.sleep(0.05)
    creating.cancel()
    await asyncio.wait([creating])
    await asyncio.to_thread(eventually, lambda: held)
    confirm(*held[0])
    channel = await groups[0].create_channel(1, "t", timeout=5)
    await channel.recv(inbox := bytearray(1))
    assert (creating.cancelled(), channel.id, inbox) == (True, theirs.id, b"x")


async def test_a_create_that_is_cancelled_as_it_publishes_a_region_can_be_repeated(groups):
    _, theirs = await asyncio.gather(*(g.create_channel(1 - g.rank, "t") for g in groups))
    region = groups[0].allocate(8, "r")
    with (
        patch.object(groups[0]._member.publisher, "_announce", side_effect=asyncio.CancelledError),
        pytest.raises(asyncio.CancelledError),
    ):
        await groups[0].create_channel(1, "t", memory=[region])
    await groups[0].create_channel(1, "t", memory=[region])
    assert (await theirs.remote("r", timeout=5)).nbytes == 8


async def test_a_task_that_has_been_cancelled_can_still_wait(groups):
    async def clean_up():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return await groups[0].recv(bytearray(1))

    task = asyncio.create_task(clean_up())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.sleep(0.1)
    await groups[1].send(b"x", 0)
    assert await task == 1


async def test_a_plan_starts_only_when_it_is_awaited(groups):
    async def capture(group):
        async with group.capture() as plan:
            await (group.send(b"x", 1) if group.rank == 0 else group.recv(bytearray(1), 0))
        return plan

    _, plan = await asyncio.gather(*map(capture, groups))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(plan.run(), 0)
    await groups[0].send(b"y", 1)
    await groups[1].recv(inbox := bytearray(1), 0, timeout=5)
    assert inbox == b"y"


async def test_idle_receives_are_not_woken(groups, monkeypatch):
    count, turns, wait = 5000, Counter(), Transfer.wait

    def counted(transfer, *arguments):
        turns[transfer] += 1
        return wait(transfer, *arguments)

    monkeypatch.setattr(Transfer, "wait", counted)
    inboxes = np.zeros((count, 1), np.int64)
    receives = asyncio.gather(
        *(groups[0].recv(inbox, 1 if n % 2 else None) for n, inbox in enumerate(inboxes))
    )
    while turns.total() < 2 * count:
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.6)
    # Each wakes once, to show in the rank's page that it is waiting.
    assert set(turns.values()) == {2}
    for number in range(count):
        await groups[1].send(np.array([number]), 0)
    await receives
    assert inboxes.ravel().tolist() == list(range(count))
