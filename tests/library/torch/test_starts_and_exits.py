"""What a PyTorch job takes from its surroundings, and what its threads may count on at exit."""

import json
import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint

import ranklink.torch
from tests.tools.inside import raises


def test_a_worker_that_returns_during_async_save_leaves_its_checkpoint(start, scratch, flags):
    def rank(rank, init):
        def work():
            init()
            if rank == 1:
                flags.wait("returned")
                time.sleep(0.2)
            checkpoint.async_save({f"of{rank}": torch.tensor(rank + 7)}, checkpoint_id=saved)
            flags.set("returned")

        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        flags.meet("ended", rank, range(2))
        assert (saved / ".metadata").exists()
        state = {"of0": torch.tensor(0), "of1": torch.tensor(0)}
        checkpoint.load(state, checkpoint_id=saved, no_dist=True)
        return worker.exitcode, [each.item() for each in state.values()]

    saved = scratch / "saved"
    assert start(rank).results(quiet=False) == [(0, [7, 8])] * 2


def table(size, status="completed"):
    devices = [
        {"rank_id": str(n), "device_id": str(n), "device_ip": f"127.0.9.{n + 1}"}
        for n in range(size)
    ]
    servers = [{"server_id": "elsewhere", "device": devices}]
    return json.dumps({"version": "1.0", "status": status, "server_list": servers})


def total(rank, init):
    init(seconds=20)
    dist.all_reduce(tensor := torch.tensor(rank + 1))
    return tensor.item()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (None, "No such file"),
        ("{", "rank table"),
        (table(8), "its world size is 8"),
        (table(2, "initializing"), "initializing"),
    ],
    ids=["missing", "faulty", "of another size", "never completed"],
)
def test_a_leftover_rank_table_is_ignored_with_a_warning(start, scratch, text, reason):
    if text:
        (scratch / "table.json").write_text(text)
    job = start(total, RANK_TABLE_FILE=scratch / "table.json")
    assert job.results(quiet=False) == [3, 3]
    assert "RANK_TABLE_FILE is ignored" in job.ranks[0].output()
    assert reason in job.ranks[0].output()
    assert not job.ranks[1].output()


def test_a_table_that_only_another_node_names_is_ignored(start):
    def rank(rank, init):
        os.environ["RANK_TABLE_FILE"] = "/nowhere" * rank
        return total(rank, init)

    assert start(rank).results() == [3, 3]


def test_a_leftover_table_of_one_server_does_not_split_a_job_on_two(start, scratch, nodes):
    (scratch / "table.json").write_text(table(2))
    job = start(total, on=nodes, RANK_TABLE_FILE=scratch / "table.json")
    assert job.results(quiet=False) == [3, 3]
    assert "RANK_TABLE_FILE is ignored: at rank 1, it has one server" in job.ranks[0].output()


@pytest.mark.parametrize("theirs", ["missing", "of another size", "different"])
def test_a_leftover_table_that_not_every_rank_has_is_ignored(start, scratch, theirs):
    def rank(rank, init):
        if rank == 2:
            os.environ["RANK_TABLE_FILE"] = str(scratch / theirs)
        return total(rank, init)

    (scratch / "ours").write_text(table(3))
    (scratch / "of another size").write_text(table(8))
    (scratch / "different").write_text(table(3).replace("127.0.9.", "127.0.8."))
    job = start(rank, 3, RANK_TABLE_FILE=scratch / "ours")
    assert job.results(quiet=False) == [6, 6, 6]
    assert "RANK_TABLE_FILE is ignored" in job.ranks[0].output()


def test_a_table_that_fits_is_used(start, scratch, rail_nodes):
    def rank(rank, init):
        init()
        return ranklink.torch.group().endpoints(rank)[0].address

    servers = [
        {"server_id": str(n), "device": [{"rank_id": n, "device_id": 0, "device_ip": address}]}
        for n, address in enumerate(["127.0.1.2", "127.0.1.3"])
    ]
    path = scratch / "table.json"
    path.write_text(json.dumps({"version": "1.0", "status": "completed", "server_list": servers}))
    assert start(rank, on=rail_nodes, RANK_TABLE_FILE=path).results() == ["127.0.1.2", "127.0.1.3"]


def test_a_table_that_was_asked_for_must_fit(start):
    def rank(_rank, init):
        with raises(ranklink.InvalidArgument, "RANKLINK_RANK_TABLE", "No such file"):
            init()

    start(rank, 1, RANKLINK_RANK_TABLE="/nowhere").results()


def test_ranks_whose_runtime_directories_differ_use_rank_0_s(start, private, scratch):
    def rank(rank, init):
        if rank:
            os.environ["XDG_RUNTIME_DIR"] = str(scratch / "other")
        return total(rank, init)

    (scratch / "other").mkdir()
    assert start(rank, RANKLINK_RUN_DIR="", **private).results() == [3, 3]
    assert not (scratch / "other/ranklink/lock").exists()
