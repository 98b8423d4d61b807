"""What the tests of the PyTorch back end on a device share."""

import os
import threading
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.devices import accelerator
from tests.tools.patience import JOB_PATIENCE

# Long enough for the host to get ahead of the device, which is all that a missing wait needs.
LATE = 0.003
DDP_WARNINGS = ("Time stats are currently only collected", "did not find any unused parameters")


def in_default_group(
    launch, scratch, function, size=2, *, backend="ranklink", bound=False, on=None
):
    """Runs `function(rank)` on device `rank % 2`, which must never be synchronised as a whole."""

    def main():
        rank = int(os.environ["RANK"])
        torch.sim.set_device(rank % 2)
        store, timeout = dist.FileStore(f"{scratch}/store"), timedelta(seconds=JOB_PATIENCE / 2)
        device = torch.device("sim", rank % 2) if bound else None
        dist.init_process_group(backend, None, timeout, size, rank, store, device_id=device)
        result = function(rank)
        assert accelerator.counters().device_synchronizations == 0
        return result

    job = launch.start(main, size, on=on, GLOO_SOCKET_IFNAME="lo")
    results = job.results(quiet=False)
    printed = [line for rank in job.ranks for line in rank.output().splitlines()]
    assert not [line for line in printed if not any(each in line for each in DDP_WARNINGS)]
    return results


@contextmanager
def behind_a_callback():
    """Collectives that are called in the block start after it, on the thread of the futures."""
    ended = threading.Event()
    dist.group.WORLD.runner._callbacks.submit(ended.wait)
    try:
        yield
    finally:
        ended.set()
