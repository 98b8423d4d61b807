"""PyTorch jobs with one of today's ranks and one of the release's."""

import os
import subprocess
from contextlib import ExitStack

import pytest

from tests.compat.release import PYTHONS
from tests.tools.paths import ROOT
from tests.tools.patience import JOB_PATIENCE

_RANK = """
import site, sys
site.addsitedir(sys.argv[1])
import torch, torch.distributed as dist, ranklink.torch
rank = int(sys.argv[2])
dist.init_process_group("ranklink", f"file://{sys.argv[3]}", world_size=2, rank=rank)
for group in (None, dist.new_group([0, 1])):
    summed, copied = (torch.eye(3)[rank].to_sparse() for _ in range(2))
    dist.all_reduce(summed, group=group)
    dist.broadcast(copied, 1, group=group)
    dist.barrier(group)
    print(summed.to_dense().tolist(), copied.to_dense().tolist())
"""


@pytest.mark.parametrize("releases", [("new", "old"), ("old", "new")])
def test_sparse_collectives_work_beside_a_rank_of_the_release(daemon, scratch, releases):
    (torch,) = ROOT.glob(".tools/torch/lib/python*/site-packages")
    environment = os.environ | {"RANKLINK_RUN_DIR": str(daemon.run_dir), "RANKLINK_TIMEOUT": "20"}

    def start(rank, release):
        command = [PYTHONS[release], "-Pc", _RANK, torch, str(rank), scratch / "store"]
        process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        ranks = [start(*each) for each in enumerate(releases)]
        said = [(rank.communicate(timeout=JOB_PATIENCE)[0], rank.returncode) for rank in ranks]
    assert said == [(b"[1.0, 1.0, 0.0] [0.0, 1.0, 0.0]\n" * 2, 0)] * 2
