"""Trains one small transformer in three ways on each back end, and writes the losses as JSON."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import ranklink.torch  # noqa: F401

STEPS, WORDS, WIDTH = 20, 16, 32


def transformer():
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 2, 64, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))


def loss_of(scores, words):
    return nn.functional.cross_entropy(scores.flatten(0, 1), words.flatten())


def train(model, step, seed):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2), []
    for words in torch.randint(WORDS, (STEPS, 4, 8), generator=torch.Generator().manual_seed(seed)):
        optimizer.zero_grad()
        losses.append(step(words, (words + 1) % WORDS))
        optimizer.step()
    return losses


def data_parallel(model):
    def step(words, following):
        loss = loss_of(model(words), following)
        loss.backward()
        return loss.item()

    return train(model, step, dist.get_rank())


def ddp():
    return data_parallel(nn.parallel.DistributedDataParallel(transformer(), bucket_cap_mb=0.01))


def fsdp2():
    model, mesh = transformer(), dist.init_device_mesh("cpu", (2,))
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh)
    return data_parallel(model)


def pipeline():
    rank = dist.get_rank()
    half = transformer()[2 * rank : 2 * rank + 2]
    schedule = Schedule1F1B(PipelineStage(half, rank, 2, torch.device("cpu")), 4, loss_of)

    def step(words, following):
        losses = []
        schedule.step(target=following, losses=losses) if rank else schedule.step(words)
        return sum(loss.item() for loss in losses)

    return train(half, step, 0)


if __name__ == "__main__":
    store, rank, size = next(dist.rendezvous("env://"))
    results = {}
    for backend in ("gloo", "ranklink"):
        dist.init_process_group(backend, None, timedelta(seconds=100), size, rank, store)
        results[backend] = {way.__name__: way() for way in (ddp, fsdp2, pipeline)}
        dist.destroy_process_group()
    Path(sys.argv[1], f"losses{rank}.json").write_text(json.dumps(results))
