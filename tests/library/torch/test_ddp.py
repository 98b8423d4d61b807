"""DDP's hooks and modes."""

import time

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from tests.tools.daemons import eventually


def gradients(state, hook, pause=0):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    for parameter in layers.parameters():
        parameter.register_hook(lambda _: time.sleep(pause))
    # A bucket for each layer. All are of one size, so no check would notice a mix-up.
    model = DistributedDataParallel(layers, bucket_cap_mb=0.01)
    model.register_comm_hook(state, hook)
    torch.manual_seed(dist.get_rank())
    for inputs in torch.randn(5, 4, 64):
        model.zero_grad()
        model(inputs).sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def test_hooks_give_the_same_gradients_whichever_rank_is_slow(spawn):
    def power_sgd(is_slow):
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        return gradients(state, powerSGD_hook.powerSGD_hook, 0.003 * is_slow)

    def rank(rank):
        exact = gradients(None, default_hooks.allreduce_hook)
        halved = gradients(None, default_hooks.fp16_compress_hook)
        torch.testing.assert_close(halved, exact, atol=0.01, rtol=0.01)
        compressed = power_sgd(rank == 0)
        assert torch.equal(compressed, power_sgd(rank == 1))
        return compressed.tolist()

    first, second = spawn(rank)
    assert first == second


def test_buckets_are_reduced_while_the_backward_pass_goes_on(spawn):
    def rank(_rank):
        def hook(_state, bucket):
            futures.append(default_hooks.allreduce_hook(None, bucket))
            return futures[-1]

        def await_reductions(_gradient):
            eventually(lambda: all(future.done() for future in futures))
            reduced.append(len(futures))

        futures, reduced = [], []
        layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(4)))
        layers[0].weight.register_hook(await_reductions)
        model = DistributedDataParallel(layers, bucket_cap_mb=0.01)
        model.register_comm_hook(None, hook)
        # The first pass has a single bucket.
        for _ in range(2):
            futures.clear()
            model(torch.ones(64)).sum().backward()
        return reduced[-1]

    assert spawn(rank) == [3, 3]


def test_sparse_gradients_are_averaged(spawn):
    def rank(rank):
        model = DistributedDataParallel(torch.nn.Embedding(3, 2, sparse=True))
        model(torch.tensor([rank])).sum().backward()
        return model.module.weight.grad.coalesce().values().tolist()

    assert spawn(rank) == [[[0.5, 0.5], [0.5, 0.5]]] * 2


def test_sparse_adam_trains_to_gloo_s_weights_when_gradients_cancel(spawn):
    def train(group):
        table = torch.nn.Embedding.from_pretrained(torch.ones(5, 2), freeze=False, sparse=True)
        model = DistributedDataParallel(table, process_group=group)
        optimizer = torch.optim.SparseAdam(model.parameters())
        sign = 1 - 2 * dist.get_rank()
        # Row 3's gradients cancel across ranks, then within each, and then are zero.
        for weights in ([1.0, 2, 3], [1.0, sign, 0], [1.0, 4, -4], [0.0, 0, 0]):
            optimizer.zero_grad()
            (model(torch.tensor([dist.get_rank(), 3, 3])).sum(1) @ torch.tensor(weights)).backward()
            optimizer.step()
        return table.weight.tolist()

    for ours, theirs in spawn(lambda _: (train(None), train(dist.new_group(backend="gloo")))):
        assert ours == theirs


def test_uneven_inputs_and_unused_parameters_are_as_on_gloo(spawn):
    class Either(torch.nn.ModuleList):
        def forward(self, inputs):
            return self[dist.get_rank()](inputs)

    def train(group):
        layers = Either(torch.nn.Linear(1, 1) for _ in range(3))
        model = DistributedDataParallel(layers, process_group=group, find_unused_parameters=True)
        seen = []
        with model.join():
            for _ in range(dist.get_rank() + 1):
                model.zero_grad()
                model(torch.ones(1)).backward()
                seen.append([None if e.bias.grad is None else e.bias.grad.item() for e in layers])
        return seen

    for ours, theirs in spawn(lambda _: (train(None), train(dist.new_group(backend="gloo")))):
        assert ours == theirs
        assert ours[0] == [0.5, 0.5, None]
