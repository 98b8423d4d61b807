"""Training that outlives a rank: ranklink run -n 3 --restarts 1 -- python recovering_ddp.py 0

The rank that the argument names is killed half-way. Without it, the run prints the same digest.
"""

import hashlib
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ranklink.torch

STEPS = 20

dist.init_process_group("ranklink")
is_victim = sys.argv[1:] == [str(dist.get_rank())] and not ranklink.torch.group().lost
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
step = 0


def catch_up() -> None:
    """A step may have ended at only some ranks, so all take the state of the one that is ahead."""
    global step
    steps = [0] * dist.get_world_size()
    dist.all_gather_object(steps, step)
    state = [model.state_dict(), optimizer.state_dict()]
    dist.broadcast_object_list(state, src=steps.index(max(steps)))
    model.load_state_dict(state[0])
    optimizer.load_state_dict(state[1])
    step = max(steps)


def train() -> None:
    global step
    # A wrapper belongs to one process group.
    wrapped = DistributedDataParallel(model)
    while step < STEPS:
        if is_victim and step == STEPS // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(32, 8)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(wrapped(inputs), inputs.sum(1, keepdim=True)).backward()
        optimizer.step()
        step += 1


while True:
    try:
        catch_up()
        train()
        # No rank leaves while another may still need it.
        if ranklink.torch.group().agree(True):
            break
    except RuntimeError as error:
        # DDP turns an error in the backward pass into a plain RuntimeError.
        if not isinstance(error, ranklink.PeerLost) and "PeerLost" not in str(error):
            raise
    ranklink.torch.recover()

weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
print(f"parameters after {step} steps: {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}")
dist.destroy_process_group()
