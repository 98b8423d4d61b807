"""A pytest plug-in for the tests from PyTorch's source, which ask for Gloo by name."""

import pytest
import torch.distributed as dist
from driver import BACKEND, FORK
from torch.testing._internal import common_fsdp

used_backend = FORK.RawValue("b")
pytorch_init = dist.init_process_group


def init_process_group(backend=None, *args, **options):
    pytorch_init(BACKEND if backend in (None, "gloo") else backend, *args, **options)
    if dist.get_backend() == BACKEND and dist.get_world_size() > 1:
        used_backend.value = True


dist.init_process_group = dist.device_mesh.init_process_group = init_process_group
# FSDPTest skips unless each rank has an accelerator. The method of its mixin accepts the CPU.
common_fsdp.FSDPTest._run = vars(common_fsdp.FSDPTestMixin)["_run"]
common_fsdp.DEVICE_COUNT = 2


@pytest.fixture(autouse=True)
def ranks_use_the_backend():
    """Many of PyTorch's tests use threads or a fake group, and would pass with any back end."""
    used_backend.value = False
    yield
    assert used_backend.value
