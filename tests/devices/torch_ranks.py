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
        torch.accelerator.set_device_index(rank % 2)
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


def layers(device, width=16):
    torch.manual_seed(dist.get_rank())
    made = [torch.nn.Linear(width, width) for _ in range(3)]
    if device != "cpu":
        # Each gradient comes late, as on a busy device.
        for layer in made:
            layer.register_full_backward_pre_hook(lambda *_: accelerator.delay(LATE))
    return torch.nn.Sequential(*(each for layer in made for each in (layer, torch.nn.ReLU()))).to(
        device
    )


def train(model, device, width):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for inputs in torch.randn(4, 4, width, generator=generator):
        optimizer.zero_grad()
        model(inputs.to(device).requires_grad_()).square().sum().div(64).backward()
        optimizer.step()
    whole = [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]
    assert {each.device.type for each in whole} == {device}
    return torch.cat([each.detach().cpu().flatten() for each in whole])


def same_on_both(wrap, width=16):
    """Trains `wrap(device)` on the CPU and on the accelerator, and returns the weights."""
    expected = train(wrap("cpu"), "cpu", width)
    device = torch.accelerator.current_accelerator().type
    with torch.Stream():
        found = train(wrap(device), device, width)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)
    return found.tolist()
