"""Two ranks through torch.distributed, on Gloo and on ranklink in turns."""

import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

from ranklink.cli.output import print_table

ROUNDS = 9


def all_reduce(nbytes):
    def prepare(group):
        dist.all_reduce(check := torch.ones(nbytes // 4), group=group)
        assert check.min() == check.max() == 2
        zeros = torch.zeros(nbytes // 4)
        return lambda: dist.all_reduce(zeros, group=group)

    return prepare


def ddp_step(group):
    """100 MB of gradients, from one sample."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(24)))
    model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group)
    optimizer, sample = torch.optim.SGD(model.parameters(), lr=1e-3), torch.ones(1, 1024)

    def step():
        optimizer.zero_grad()
        model(sample).sum().backward()
        optimizer.step()

    return step


WORK = {
    "all_reduce, 4 KiB": (all_reduce(4 << 10), 200),
    "all_reduce, 64 MiB": (all_reduce(64 << 20), 3),
    "DDP step": (ddp_step, 3),
}


def microseconds(call, repeats):
    call()
    dist.barrier()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - started) / repeats * 1e6


def main(rank, directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/store", world_size=2, rank=rank)
    groups = {"gloo": dist.new_group()}
    for transport in ("shm", "tcp"):
        os.environ["RANKLINK_TRANSPORT"] = transport
        groups[transport] = dist.new_group(backend="ranklink")
    rows = []
    for name, (prepare, repeats) in WORK.items():
        calls = [prepare(group) for group in groups.values()]
        rounds = [[microseconds(call, repeats) for call in calls] for _ in range(ROUNDS)]
        gloo, *ours = zip(*rounds, strict=True)
        rows.append([name, f"{statistics.median(gloo):.0f}"])
        for times in ours:
            gain = statistics.median(
                theirs / mine for theirs, mine in zip(gloo, times, strict=True)
            )
            rows[-1] += [f"{statistics.median(times):.0f}", f"{gain:.2f}"]
    if rank == 0:
        print_table(("work", "Gloo us", "shm us", "times faster", "tcp us", "times faster"), rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_RUNTIME_DIR"] = directory
        torch.multiprocessing.spawn(main, (directory,), nprocs=2)
