"""A client that is made from docs/wire.md alone works beside the library's ranks."""

import signal
from contextlib import ExitStack

import numpy as np
import pytest

import ranklink
from ranklink.v1.channel_pb2 import UpdateMemoryRequest
from ranklink.v1.job_pb2 import LeaveRequest
from ranklink.v1.types_pb2 import Fault
from tests.tools import raw_rank as raw
from tests.tools.inside import raises
from tests.tools.raw_group import RawChannel, RawGroup, open_default_channels
from tests.tools.raw_rank import PATIENCE, RawRank

# Fewer elements than ranks, slices that are rounded, rendezvous messages, and several passes.
COUNTS = [0, 2, 1001, 5003, 600_001]


@pytest.fixture
def beside(launch):
    """Runs a function on every rank of a job but one, and gives that rank to the raw client."""
    with ExitStack() as stack:

        def start(function, homes, rank, algorithm="whole_ring"):
            size = len(homes)
            job = launch.start(
                function,
                size,
                ranks=[each for each in range(size) if each != rank],
                on=homes,
                RANKLINK_ROOT=homes[0].address if len(set(homes)) > 1 else "",
                RANKLINK_TRANSPORT="tcp",
                RANKLINK_ALGO=algorithm,
            )
            client = stack.enter_context(RawRank(homes[rank].run_dir))
            client.attach()
            client.join(job.name, rank, size, root=homes[0].address if len(set(homes)) > 1 else "")
            return job, client, open_default_channels(client)

        yield start


def leave(client, channels):
    fault = Fault(type="PeerLost", cause="left", message="raw is done", ranks=[client.rank])
    for channel in channels:
        channel.close(fault)
    client.jobs.Leave(LeaveRequest(lease=client.lease), metadata=client.metadata, timeout=PATIENCE)


def blocks_of(rank, size, count):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(rank).integers(100, size=(size, count)).astype(np.float32)


def expected_results(rank, size, count, root):
    every = np.stack([blocks_of(each, size, count) for each in range(size)])
    total = every.sum(axis=0)
    results = {
        "all_reduce": total[0],
        "reduce_scatter": total[rank],
        "all_gather": every[:, 0],
        "broadcast": every[root, 0],
        "scatter": every[root, rank],
        "all_to_all": every[:, rank],
    }
    return results | ({"reduce": total[0], "gather": every[:, 0]} if rank == root else {})


def check_collectives(run, group):
    for number, count in enumerate(COUNTS):
        root = number % group.size
        results = run(group, blocks_of(group.rank, group.size, count), root)
        for name, expected in expected_results(group.rank, group.size, count, root).items():
            assert np.array_equal(results[name], expected), (name, count)
        group.barrier()


def run_in_library(group, blocks, root):
    first = {name: blocks[0].copy() for name in ("all_reduce", "broadcast", "reduce")}
    one = {name: np.empty_like(blocks[0]) for name in ("reduce_scatter", "scatter")}
    every = {name: np.empty_like(blocks) for name in ("all_gather", "gather", "all_to_all")}
    group.all_reduce(first["all_reduce"])
    group.reduce_scatter(one["reduce_scatter"], blocks)
    group.all_gather(every["all_gather"], blocks[0])
    group.broadcast(first["broadcast"], root)
    group.reduce(first["reduce"], root)
    group.scatter(one["scatter"], blocks, root)
    group.gather(every["gather"], blocks[0], root)
    group.all_to_all(every["all_to_all"], blocks)
    return first | one | every


def run_in_client(group, blocks, root):
    return {
        "all_reduce": group.all_reduce(blocks[0]),
        "reduce_scatter": group.reduce_scatter(blocks),
        "all_gather": group.all_gather(blocks[0]),
        "broadcast": group.broadcast(blocks[0], root),
        "reduce": group.reduce(blocks[0], root),
        "scatter": group.scatter(blocks, root),
        "gather": group.gather(blocks[0], root),
        "all_to_all": group.all_to_all(blocks),
    }


# In the last layout, the ring's order is not the ranks'.
@pytest.mark.parametrize("layout", [(0, 0, 0), (0, 1), (0, 1, 0, 1)], ids=str)
def test_it_runs_every_collective(beside, nodes, layout):
    def rank(group):
        check_collectives(run_in_library, group)

    job, client, channels = beside(rank, [nodes[each] for each in layout], 1)
    check_collectives(run_in_client, RawGroup(client, channels))
    leave(client, channels.values())
    job.results()


@pytest.mark.parametrize("size", [3, 10])
def test_it_passes_the_default_barrier(beside, nodes, flags, size):
    def rank(group):
        group.barrier()
        return flags.is_set("arrived")

    job, client, channels = beside(rank, [nodes[n % 2] for n in range(size)], 1, algorithm="")
    flags.set("arrived")
    RawGroup(client, channels).default_barrier()
    leave(client, channels.values())
    assert job.results() == [True] * (size - 1)


@pytest.mark.parametrize("name", [None, "left"])
def test_it_reduces_in_a_subgroup(beside, daemon, name):
    def rank(group):
        values = np.full(3, group.rank, np.float32)
        if group.rank == 2:
            group.new_group([2, 1], name).all_reduce(values)
        group.barrier()
        return values.tolist()

    job, client, channels = beside(rank, [daemon] * 3, 1)
    group = RawGroup(client, channels)
    total = group.first_subgroup([2, 1], name).all_reduce(np.ones(3, np.float32))
    group.barrier()
    leave(client, channels.values())
    assert [total.tolist(), *job.results()] == [[3] * 3, [0] * 3, [3] * 3]


def test_it_survives_a_daemon_restart(beside, make_daemon):
    def rank(group):
        before = group.create_channel(1, "before")
        sizes = [before.remote("old").nbytes]
        total = np.ones(1, np.float32)
        group.all_reduce(total)
        sizes.append(before.remote("new").nbytes)
        group.create_channel(1, "after").send(b"hello")
        group.barrier()
        with raises(ranklink.PeerLost, cause="left"):
            group.recv(bytearray(1), 1)
        return total[0], sizes

    def open_channel(client, **spec):
        client.create(peer=0, transport="tcp", **spec)
        ready, (descriptor,) = client.next("channel_ready")
        return RawChannel(ready.channel, descriptor)

    daemon = make_daemon().start()
    job, old, channels = beside(rank, [daemon] * 2, 1)
    region = {"name": "old", "nbytes": 8, "token": 1}
    before = open_channel(old, tag="before", memory=[region])
    group = RawGroup(old, channels)

    daemon.stop(signal.SIGKILL)
    while old.packet()[0].WhichOneof("kind"):
        pass
    assert group.all_reduce(np.ones(1, np.float32)) == 2

    with RawRank(daemon.start().run_dir) as client:
        client.attach()
        del before.info.local_regions[:]
        before.info.local_regions.add(**region)
        client.restore(old, [channels[0].info, before.info])
        update = {"channel_id": before.info.id, "add": [{"name": "new", "nbytes": 9, "token": 2}]}
        request = UpdateMemoryRequest(lease=client.lease, updates=[update])
        client.channels.UpdateMemory(request, metadata=client.metadata, timeout=PATIENCE)
        after = open_channel(client, tag="after")
        assert after.receive((0, 0, 0)) == (raw.UINT8, b"hello")
        assert daemon.held() == {0: ("running", 3), 1: ("running", 3)}
        group.barrier()
        leave(client, [channels[0], before, after])
    assert job.results() == [(2, [8, 9])]
