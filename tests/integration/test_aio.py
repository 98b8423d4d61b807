import asyncio
import inspect

import numpy as np
import pytest

import ranklink
from ranklink import aio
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
