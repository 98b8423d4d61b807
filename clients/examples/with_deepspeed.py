"""DeepSpeed's ZeRO: torchrun --standalone --nproc-per-node 2 with_deepspeed.py"""

import deepspeed
import torch
import torch.distributed as dist

deepspeed.init_distributed("ranklink")

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

torch.manual_seed(dist.get_rank())
for _ in range(12):
    inputs = torch.randn(8, 8)
    engine.backward(torch.nn.functional.mse_loss(engine(inputs), inputs.sum(1, keepdim=True)))
    engine.step()

print(f"trained on {dist.get_backend()}")
dist.destroy_process_group()
