"""`ranklink.torch.shrink` and `recover`, with the store in rank 0."""

import os
import runpy
import sys

import pytest

import ranklink
from tests.library.torch.conftest import FORKED
from tests.tools.daemons import cli, free_port
from tests.tools.inside import die, raises
from tests.tools.paths import ROOT
from tests.tools.ranks import KILLED

EXAMPLE = str(ROOT / "clients/examples/recovering_ddp.py")


def check_default_group():
    import torch
    import torch.distributed as dist

    rank, size = dist.get_rank(), dist.get_world_size()
    for backend in ("ranklink", "gloo"):
        dist.all_reduce(total := torch.tensor([rank + 1]), group=dist.new_group(backend=backend))
        assert total == size * (size + 1) // 2
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([float(rank)])).backward()
    assert model.module.weight.grad.item() == pytest.approx((size - 1) / 2)
    assert ranklink.torch.group().agree(True)
    return rank, size, ranklink.torch.group().lost


def test_shrinking_past_the_store_and_then_past_a_death_inside_shrink(start, nodes):
    def rank(rank, _):
        import torch.distributed as dist

        dist.init_process_group("ranklink", f"tcp://127.0.0.1:{port}", rank=rank, world_size=4)
        old = dist.new_group()
        check_default_group()
        with raises(ranklink.InvalidArgument, "RANKLINK_TORCH_SECRET", "call shrink"):
            ranklink.torch.recover()
        if rank == 0:
            die()
        if rank == 1:
            dist.TCPStore = lambda *_, **__: die()
        try:
            dist.barrier()
        except ranklink.PeerLost:
            assert ranklink.torch.shrink() is dist.group.WORLD
        with raises(ranklink.Error):
            old.barrier().wait()
        return check_default_group()

    port = free_port()
    results = start(rank, 4, on=[nodes[0], nodes[0], nodes[0], nodes[1]]).results()
    assert results == [KILLED, KILLED, (0, 2, [0, 1]), (1, 2, [0, 1])]


def test_a_replacement_for_rank_0_on_another_node(launch, nodes):
    def rank():
        import torch.distributed as dist

        import _ranklink_torch

        is_new = "RANKLINK_REPLACE" in os.environ
        # The fork server has imported PyTorch without the variables.
        dist.init_process_group = _ranklink_torch._without_store(dist.init_process_group)
        if is_new:
            secret = os.environ.pop("RANKLINK_TORCH_SECRET")
            with raises(ranklink.InvalidArgument, "RANKLINK_TORCH_SECRET"):
                dist.init_process_group("ranklink")
            os.environ["RANKLINK_TORCH_SECRET"] = secret
        dist.init_process_group("ranklink")
        if not is_new:
            ranklink.torch.group().agree(True)
            if dist.get_rank() == 0:
                die()
            ranklink.torch.recover()
        result = check_default_group()
        # A later default group is no replacement.
        dist.destroy_process_group()
        dist.init_process_group("ranklink")
        dist.barrier()
        return result

    options = FORKED | {"RANKLINK_TORCH_SECRET": "s", "GLOO_SOCKET_IFNAME": "lo"}
    job = launch.start(rank, 2, on=nodes, **options)
    options |= {"RANKLINK_REPLACE": 1, "RANKLINK_ROOT": nodes[0].address}
    spare = launch.start(rank, 2, ranks=[0], on=nodes[1:], job=job.name, **options)
    assert job.results(quiet=False) + spare.results(quiet=False) == [
        KILLED,
        (1, 2, [0]),
        (0, 2, [0]),
    ]


def test_the_example_ends_with_the_parameters_of_an_undisturbed_run(start, daemon):
    def undisturbed(_, init):
        import torch.distributed as dist

        init()
        dist.init_process_group = lambda _: None
        runpy.run_path(EXAMPLE)

    job = start(undisturbed, 3)
    job.results(quiet=False)
    (expected,) = {rank.output().splitlines()[-1] for rank in job.ranks}
    assert expected.startswith("parameters after 20 steps")
    flags = f"--run-dir={daemon.run_dir}", "-n3", "--restarts=1"
    done = cli("run", *flags, "--", sys.executable, EXAMPLE, "0")
    assert (done.returncode, "replaces rank 0" in done.stderr) == (0, True), done.stderr
    assert sorted(done.stdout.splitlines()) == [f"[{rank}] {expected}" for rank in range(3)]


def test_a_future_is_done_once_its_work_has_been_waited_for(spawn):
    """torchft counts on that."""

    def rank(_):
        import torch
        import torch.distributed as dist

        work = dist.all_reduce(torch.ones(1), async_op=True)
        work.wait()
        return work.get_future().done()

    assert spawn(rank) == [True, True]
