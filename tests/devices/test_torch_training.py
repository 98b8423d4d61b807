"""DDP and FSDP2 end with the same weights on the device as on the CPU."""

from functools import partial

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.devices.torch_ranks import in_default_group, layers, same_on_both


@pytest.fixture
def spawn(launch, scratch):
    return partial(in_default_group, launch, scratch)


def test_ddp_with_its_options_and_hooks(spawn, nodes):
    def rank(_rank):
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

        def wrap(device, hook=None, state=lambda: None, **options):
            model = DistributedDataParallel(layers(device), bucket_cap_mb=0.001, **options)
            if hook:
                model.register_comm_hook(state(), hook)
            return model

        low_rank = partial(powerSGD_hook.PowerSGDState, None, start_powerSGD_iter=2)
        return [
            same_on_both(partial(wrap, **options))
            for options in (
                {},
                {"find_unused_parameters": True, "gradient_as_bucket_view": True},
                {"hook": default_hooks.fp16_compress_hook},
                {"hook": powerSGD_hook.powerSGD_hook, "state": low_rank},
            )
        ]

    first, second = spawn(rank, on=nodes, bound=True)
    assert first == second


def test_fsdp2_alone_and_with_replicas(spawn):
    def rank(_rank):
        from torch.distributed.fsdp import fully_shard

        def wrap(device, shape, names):
            mesh, model = dist.init_device_mesh(device, shape, mesh_dim_names=names), layers(device)
            for each in model.parameters():
                dist.broadcast(each.detach(), 0)
            for layer in model[::2]:
                fully_shard(layer, mesh=mesh)
            return fully_shard(model, mesh=mesh)

        meshes = {(4,): ("shard",), (2, 2): ("replicate", "shard")}
        return [same_on_both(partial(wrap, shape=s, names=names)) for s, names in meshes.items()]

    first, *others = spawn(rank, 4)
    assert others == [first] * 3
