"""A trainer writes new weights into a process that keeps serving:

    torchrun --standalone --nproc-per-node 2 push_weights.py

Each version goes into a spare model, so that no request sees half of one.
"""

import torch
import torch.distributed as dist

import ranklink.torch

VERSIONS = 3
PUSHED = 0


def make_model() -> torch.nn.Module:
    return torch.nn.Linear(8, 1)


def train(channel: ranklink.Channel) -> None:
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for version in range(VERSIONS):
        for inputs in torch.randn(15, 32, 8):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
            optimizer.step()
        for name, weights in model.state_dict().items():
            channel.put(weights, channel.remote(f"{version}/{name}"))
        channel.notify(PUSHED)


def serve(group: ranklink.Group, channel: ranklink.Channel) -> None:
    model, request = make_model(), torch.ones(8)
    for version in range(VERSIONS):
        spare = make_model()
        regions = [group.register(w, f"{version}/{name}") for name, w in spare.state_dict().items()]
        channel.update_mem(add=regions)
        pushed = channel.wait(PUSHED, async_op=True)
        while not pushed.done():
            model(request)
        pushed.wait()
        for region in regions:
            region.close()
        model = spare
        print(f"version {version} adds eight ones up to {model(request).item():.1f}")


dist.init_process_group("ranklink")
torch.manual_seed(0)
group = ranklink.torch.group()
with group.create_channel(1 - group.rank, "weights") as channel:
    train(channel) if group.rank == 0 else serve(group, channel)
    dist.barrier()
dist.destroy_process_group()
