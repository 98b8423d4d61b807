"""Seeded tensors, for code that runs inside a rank."""

import torch

from tests.devices import accelerator
from tests.tools.inside import pattern


def on_host(nbytes, seed=0):
    return torch.from_numpy(pattern(nbytes, seed))


def on_device(nbytes, seed=0):
    return on_host(nbytes, seed).to("sim")


def late(values, seconds=0.02):
    """A device tensor that is zero until the current stream has come this far."""
    source = values.to("sim")
    tensor = torch.zeros_like(source)
    accelerator.delay(seconds)
    return tensor.copy_(source)


def holds(tensor, nbytes, seed=0):
    return torch.equal(tensor.cpu(), on_host(nbytes, seed))
