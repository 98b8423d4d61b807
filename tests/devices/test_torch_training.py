"""DDP and FSDP2 end with the same weights on the device as on the CPU."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.devices import accelerator
from tests.devices.torch_ranks import LATE, in_default_group


@pytest.fixture
def spawn(launch, scratch):
    return partial(in_default_group, launch, scratch)


def layers(device):
    torch.manual_seed(dist.get_rank())
    made = [torch.nn.Linear(16, 16) for _ in range(3)]
    if device == "sim":
        # Each gradient comes late, as on a busy device.
        for layer in made:
            layer.register_full_backward_pre_hook(lambda *_: accelerator.delay(LATE))
    return torch.nn.Sequential(*(each for layer in made for each in (layer, torch.nn.ReLU()))).to(
        device
    )


def train(model, device):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for inputs in torch.randn(4, 4, 16, generator=generator):
        optimizer.zero_grad()
        model(inputs.to(device).requires_grad_()).square().sum().div(64).backward()
        optimizer.step()
    whole = [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]
    assert {each.device.type for each in whole} == {device}
    return torch.cat([each.detach().cpu().flatten() for each in whole])


def same_on_both(wrap):
    expected = train(wrap("cpu"), "cpu")
    with torch.Stream():
        found = train(wrap("sim"), "sim")
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)
    return found.tolist()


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
