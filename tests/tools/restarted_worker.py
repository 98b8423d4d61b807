"""Rank 1 is killed in the first attempt. The others keep what they were told."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import ranklink.torch  # noqa: F401

directory, attempt = Path(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# torchrun would otherwise race the error with its signal.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
dist.init_process_group("ranklink")
rank, model = dist.get_rank(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
try:
    for step in range(10):
        if (attempt, rank, step) == (0, 1, 5):
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.ones(4)).sum().backward()
except RuntimeError as error:
    (directory / f"error{rank}").write_text(str(error))
    raise
(directory / f"finished{rank}").write_text(str(attempt))
