"""`ranklink top` on a DDP job, whose collectives run in the background."""

import time

import pytest

from tests.tools.steps import named, stepping


@pytest.mark.alone
def test_top_names_the_straggler_of_a_ddp_job(start, daemon, flags):
    def rank(rank, init):
        import torch
        import torch.distributed as dist

        init()
        layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
        model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.02)
        stop = torch.zeros(1)
        while not stop:
            time.sleep(0.055 if rank == 1 else 0.05)
            model(torch.ones(4, 64)).sum().backward()
            dist.all_reduce(stop.fill_(flags.is_set("stop")))
            flags.set(f"stepping-{rank}")
        dist.destroy_process_group()

    with stepping(start(rank, on=[daemon]), flags, range(2)):
        [name] = [job["name"] for job in daemon.status()["jobs"] if job["generation"]]
        sample = daemon.report("top", name, "--seconds=1.5")
    assert named(sample) == [1], sample
    assert 3 < sample["stragglers"][0]["late_ms"] < 8
