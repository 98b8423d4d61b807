"""What becomes `torch.sim`, after the pattern of `torch.cuda`. A fork server may import it."""

from contextlib import contextmanager

import torch

from tests.devices import accelerator

accelerator.load()

Event = torch.Event
Stream = torch.Stream
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
empty_cache = torch.accelerator.empty_cache
memory_allocated = torch.accelerator.memory_allocated
memory_snapshot = accelerator.memory_snapshot
set_device = torch.accelerator.set_device_index
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return accelerator.load().sim_device_count()


def device(which):
    index = which if isinstance(which, int) else torch.device(which).index
    return torch.accelerator.device_index(index)


@contextmanager
def stream(which):
    which = which or current_stream()
    with device(which.device_index):
        before = current_stream()
        set_stream(which)
        try:
            yield
        finally:
            set_stream(before)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed):
    """Its random numbers come from the CPU's generator."""
    torch.default_generator.manual_seed(seed)


def _is_in_bad_fork():
    return False
