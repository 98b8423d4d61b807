"""Hugging Face's Trainer: torchrun --standalone --nproc-per-node 2 with_trainer.py"""

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

# accelerate refuses ddp_backend="ranklink", but uses a group that has already started.
dist.init_process_group("ranklink")

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2))
dataset = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (64, 8))]
arguments = TrainingArguments(use_cpu=True, learning_rate=0.01, save_strategy="no")
Trainer(model, arguments, train_dataset=dataset).train()

print(f"trained on {dist.get_backend()}")
dist.destroy_process_group()
