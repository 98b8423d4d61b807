"""Groups as people make them."""

import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ranklink.torch
from tests.tools.inside import raises


def total(group=None):
    dist.all_reduce(value := torch.tensor(10 ** dist.get_rank()), group=group)
    return value.item()


def test_a_group_spans_two_jobs(start, scratch, nodes):
    def rank(rank, _init):
        name, own, size = ("trainer", rank, 2) if rank < 2 else ("server", 0, 1)
        # Each job's launcher has named its own first node.
        os.environ["RANKLINK_ROOT"] = addresses[rank // 2]
        store = dist.FileStore(f"{scratch}/{name}")
        dist.init_process_group("ranklink", store=store, rank=own, world_size=size)
        weights = torch.arange(3) * (rank == 0)
        if rank != 1:
            c10d, store = dist.distributed_c10d, dist.FileStore(f"{scratch}/sync")
            minute = timedelta(minutes=1)
            group, _ = c10d._new_process_group_helper(
                2, rank // 2, [], "ranklink", store, "sync", timeout=minute
            )
            c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
            dist.broadcast(weights, 0, group)
            dist.destroy_process_group(group)
        return weights.tolist(), total()

    addresses = [node.address for node in nodes]
    results = start(rank, 3, on=nodes).results()
    assert results == [([0, 1, 2], 11), ([0, 0, 0], 11), ([0, 1, 2], 1)]


def test_overlapping_groups_that_only_their_members_make(spawn):
    def rank(rank):
        sums = [
            total(dist.new_group(ranks, use_local_synchronization=True))
            for ranks in ([0, 1], [1, 2], [0, 2], [1, 2])
            if rank in ranks
        ]
        return [*sums, total(dist.new_group())]

    assert spawn(rank, 3) == [[11, 101, 111], [11, 110, 110, 111], [110, 101, 110, 111]]


def test_split_group(spawn):
    def rank(rank):
        halves = dist.split_group(split_ranks=[[0, 1], [2, 3]], group_desc="half")
        alone = dist.split_group(halves, [[1]])
        is_member = isinstance(alone, dist.ProcessGroup)
        pair = dist.group.WORLD.split_group([0, 3])
        if pair:
            pair.allreduce(value := torch.tensor(rank + 1)).wait()
            assert value == 5
        return total(halves), halves.group_desc, is_member and total(alone), bool(pair)

    assert spawn(rank, 4) == [
        (11, "half", False, True),
        (11, "half", 10, False),
        (1100, "half", False, False),
        (1100, "half", 1000, True),
    ]


@pytest.mark.parametrize("backend", ["cpu:ranklink,cuda:gloo", "cuda:gloo,cpu:ranklink"])
def test_a_group_keeps_its_other_back_end(start, backend):
    def rank(rank, init):
        init(backend)
        for group in (dist.group.WORLD, dist.new_group([0, 1])):
            assert {each.type for each in group._device_types} == {"cpu", "cuda"}
            assert total(group) == 11
            # Gloo takes host tensors too, so this shows that it is connected.
            other = group._get_backend(torch.device("cuda"))
            other.allreduce([value := torch.tensor(rank + 1)]).wait()
            assert (other.name(), value) == ("gloo", 3)
            assert ranklink.torch.group(group).size == 2
        assert len(dist.distributed_c10d._world.pg_map) == 2
        dist.destroy_process_group()

    start(rank).results()


def test_calls_go_to_the_back_end_of_their_tensors_device(start):
    def rank(rank, init):
        init("cpu:gloo,cuda:ranklink")
        counted = dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group
        before = counted()
        dist.barrier()
        dist.monitored_barrier()
        batch = [dist.P2POp(dist.isend, torch.tensor(rank), 1 - rank)]
        batch.append(dist.P2POp(dist.irecv, theirs := torch.tensor(9), 1 - rank))
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        ours = dist.group.WORLD.runner.sequence_number
        return total(), theirs.item(), counted() > before + 1, ours

    assert start(rank).results() == [(11, 1, True, 0), (11, 0, True, 0)]


def test_a_group_may_be_bound_to_a_device(spawn):
    def rank(_rank):
        return total(dist.new_group(device_id=torch.device("cuda", 0)))

    assert spawn(rank) == [11, 11]


def test_a_batch_may_name_its_caller(spawn):
    def rank(rank):
        inbox, batch = torch.zeros(2, 2).t(), []
        for peer in range(2):
            batch.append(dist.P2POp(dist.irecv, inbox[peer], peer))
            batch.append(dist.P2POp(dist.isend, torch.full([2], 10.0 * rank + peer), peer))
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        for tag in (1, 2, 1):
            dist.isend(sent := torch.tensor(tag + len(batch)), rank, tag=tag).wait()
            sent.zero_()
            batch.pop()
        order = torch.zeros(3, dtype=torch.int64)
        for slot, tag in zip(order, (2, 1, 1), strict=True):
            dist.irecv(slot, rank, tag=tag).wait()
        with raises(ranklink.Timeout, "has not sent itself"):
            dist.irecv(torch.zeros(1), rank, tag=5).wait(timedelta(seconds=0.05))
        dist.isend(torch.zeros(2), rank)
        with raises(ranklink.Mismatch, "2 of torch.float32"):
            dist.irecv(torch.zeros(1), rank).wait()
        return inbox[:, 0].tolist(), order.tolist()

    assert spawn(rank) == [([0, 10], [5, 5, 3]), ([1, 11], [5, 5, 3])]


@pytest.mark.parametrize("ending", ["destroy", "exit"])
def test_unmatched_sends_in_both_directions_stall_nothing(start, ending):
    def rank(rank, init):
        init(seconds=3600)
        for group in (None, dist.new_group()):
            dist.isend(torch.ones(1 << 20), 1 - rank, group)
        dist.barrier()
        if ending == "destroy":
            dist.destroy_process_group()

    start(rank, teardown=True).results()


def test_destroy_returns_while_a_send_waits_for_its_receive(start, flags):
    def rank(rank, init):
        init(seconds=3600)
        if rank == 0:
            dist.isend(torch.ones(1 << 20), 1)
            dist.destroy_process_group()
            return flags.set("destroyed")
        flags.wait("destroyed")
        time.sleep(0.1)
        dist.recv(inbox := torch.zeros(1 << 20), 0)
        return inbox.min().item()

    assert start(rank, teardown=True).results() == [None, 1]


_WITH_NO_IMPORT = """
import atexit, sys, torch, torch.distributed as dist
atexit.register(lambda: print(dist.all_reduce(value) or "at exit"))
assert "ranklink" not in sys.modules
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
expected = "gloo" if torch.__version__ >= "2.7" else "undefined"
assert dist.group.WORLD.name() == expected, "being installed has changed another back end's group"
dist.destroy_process_group()
dist.init_process_group("ranklink", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(value := torch.ones(1))
print(dist.group.WORLD.name(), value.item())
"""


def test_importing_ranklink_after_torch_leaves_init_nothing_to_load():
    code = "import sys, torch, ranklink; sys.exit('ranklink.group' not in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_the_back_end_needs_no_import(daemon):
    environment = os.environ | {"RANKLINK_RUN_DIR": str(daemon.run_dir), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", _WITH_NO_IMPORT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    said = done.stdout.splitlines()[-2:]
    assert (said, done.returncode) == (["ranklink 1.0", "at exit"], 0), done.stderr
