"""Long work goes in slices, between which the daemon serves others."""

import asyncio
import socket
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from ranklink.v1.channel_pb2 import UpdateMemoryRequest
from ranklink.v1.job_pb2 import RestoreRequest
from ranklinkd.core.context import SLICE_PAUSE
from ranklinkd.core.records import events, messages
from ranklinkd.core.records.values import ChannelSpec, Region
from ranklinkd.core.work import STEPS_PER_SLICE, finish
from ranklinkd.edges.monitoring.probe_connections import ProbeConnections
from ranklinkd.edges.runtime.scheduler import Scheduler
from ranklinkd.wire import pieces
from tests.tools.inside import raises
from tests.tools.messages import messages_of
from tests.tools.simulation import Cluster


def connect(cluster, a, b, count):
    calls = [
        each.create(*(ChannelSpec(1 - each.rank, "t", n) for n in range(count))) for each in (a, b)
    ]
    cluster.run(2)
    return [created.channel.id for created in calls[0].result()]


@pytest.mark.parametrize("placement", [[0, 0], [0, 1]])
def test_a_rank_s_channels_close_in_slices_while_another_job_is_served(placement):
    cluster = Cluster(2)
    a, b = cluster.start_job(placement)
    other, _ = cluster.start_job(placement, job="other")
    connect(cluster, a, b, 1000)
    lease = a.host.node.jobs.lease(a.lease)
    a.host.detach(a.process)
    assert lease.channel_count >= 1000 - STEPS_PER_SLICE
    assert other.destroy("none").is_done
    cluster.run(SLICE_PAUSE)
    assert lease.channel_count
    cluster.run()
    assert (lease.channel_count, b.ends(), b.process.gone[0].cause) == (0, [], "died")


def test_two_jobs_long_work_takes_turns():
    cluster = Cluster(1)
    ranks = [cluster.start_job([0, 0], job=name)[0] for name in "ab"]
    long, short = (
        rank.destroy(*"x" * count) for rank, count in zip(ranks, (9000, 300), strict=True)
    )
    while not short.is_done:
        cluster.run(SLICE_PAUSE)
    assert not long.is_done


def test_a_large_update_crosses_the_link_in_small_messages_and_as_one_version(monkeypatch):
    cluster = Cluster(2)
    a, b = cluster.start_job([0, 1])
    (channel,) = connect(cluster, a, b, 1)
    sizes, transmit = [], cluster.transmit

    def count(sender, event, queue):
        sizes.extend(len(m.add) for m in event.messages if isinstance(m, messages.Publish))
        transmit(sender, event, queue)

    monkeypatch.setattr(cluster, "transmit", count)
    update = a.update(channel, [Region(str(n), 1) for n in range(5000)])
    cluster.run()
    assert (update.result(), b.ends()[0].remote_version) == ([1], 1)
    assert sum(sizes) == len(b.process.remote[channel]) == 5000
    assert max(sizes) <= 64


def test_calls_that_wait_cannot_together_pass_the_limit_on_regions(monkeypatch):
    monkeypatch.setattr("ranklinkd.core.limits.REGIONS_PER_END", 10)
    cluster = Cluster(2)
    a, b = cluster.start_job([0, 1])
    memories = [tuple(Region(f"{n}{name}", 1) for n in range(4)) for name in "abc"]
    calls = [a.create(ChannelSpec(1, "t", memory=memory)) for memory in memories]
    b.create(ChannelSpec(0, "t"))
    cluster.run()
    with raises(ValueError, "at most 10 at one end"):
        calls[2].result()
    assert len(b.ends()[0].remote_regions) == 8
    # What a batch removes makes room for what it adds later.
    (end,) = a.ends()
    names = tuple(region.name for region in memories[0])
    swap = events.MemoryUpdate(end.id, remove=names), events.MemoryUpdate(end.id, add=memories[2])
    call = a.host.call(events.UpdateMemory(a.lease, swap, 60))
    cluster.run()
    assert len(call.result()) == 2


@settings(max_examples=40)
@given(st.sampled_from([RestoreRequest, UpdateMemoryRequest]), st.integers(1, 60), st.data())
def test_parsing_in_pieces_agrees_with_protobuf(kind, size, data):
    parts = data.draw(st.lists(messages_of(kind), max_size=2))
    whole = bytearray(b"".join(part.SerializeToString() for part in parts))
    whole = whole[: data.draw(st.none() | st.integers(0, len(whole)))]

    def outcome(parse):
        try:
            parse(message := kind())
        except DecodeError:
            return None
        return message.SerializeToString(deterministic=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_BYTES", size)
        in_pieces = outcome(lambda message: finish(pieces.merge(message, memoryview(whole))))
    assert in_pieces == outcome(lambda message: message.MergeFromString(bytes(whole)))


async def test_owners_take_turns_however_many_lanes_each_has():
    taken = []

    def work(name, steps):
        for _ in range(steps):
            taken.append(name)
            # Longer than a slice.
            time.sleep(0.001)
            yield
        return name

    scheduler = Scheduler()
    flood = [scheduler.start("greedy", queue, work("greedy", 100)) for queue in range(50)]
    first, second = (scheduler.start("modest", 0, work(name, 2)) for name in ("first", "second"))
    assert await second == "second"
    assert first.done()
    assert taken.count("greedy") < 10
    assert [name for name in taken if name != "greedy"] == ["first"] * 2 + ["second"] * 2
    for future in flood:
        future.cancel()
    before = len(taken)
    await asyncio.sleep(0.01)
    assert len(taken) == before


async def test_a_probe_has_many_turns_before_the_strays_behind_it_push_it_out():
    outcome = asyncio.get_running_loop().create_future()

    async def serve(slot):
        slot.has_sent = True
        if slot.connection.recv(5) == b"stray":
            await asyncio.Event().wait()
        try:
            for _ in range(50):
                await asyncio.sleep(0)
        except asyncio.CancelledError:
            outcome.set_result("pushed out")
            raise
        outcome.set_result("answered")

    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=128))
        for words in [b"probe"] + [b"stray"] * 100:
            stack.enter_context(socket.create_connection(listener.getsockname())).sendall(words)
        slots = ProbeConnections(
            64, SimpleNamespace(spawn=asyncio.create_task), serve, lambda: None
        )
        with closing(slots.fill_from(listener)):
            assert await outcome == "answered"
        for task in slots.serving.values():
            task.cancel()
        await asyncio.gather(*slots.serving.values(), return_exceptions=True)
