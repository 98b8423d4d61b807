"""1 GB of weights from one Ray actor to another, by each method in turns.

The clock runs from the driver's calls until the worker's model has the new weights.
"""

import os
import statistics
import time

import torch
import torch.distributed as dist

from ranklink.cli.output import print_table
from ranklink.weights import Receiver, Sender
from tests.tools import local_ray

ROUNDS = 7
WARM_UP = 2
TENSORS, ELEMENTS = 100, 2_500_000


class Side:
    def __init__(self, rank, store):
        torch.set_num_threads(1)
        self.weights = {f"layer{n}": torch.ones(ELEMENTS) for n in range(TENSORS)}
        self.newest = self.weights
        dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
        self.end = Receiver("bench", self.weights) if rank else Sender("bench")
        if rank == 0:
            self.end.wait_for_workers(1)

    def mark(self, version):
        for tensor in self.weights.values():
            tensor[0] = tensor[-1] = version

    def marks(self):
        return {float(tensor[end]) for tensor in self.newest.values() for end in (0, -1)}

    def push(self, version):
        self.end.push(self.weights, version)

    def receive(self):
        self.newest = self.end.receive().state_dict

    def broadcast(self):
        for work in [dist.broadcast(each, 0, async_op=True) for each in self.weights.values()]:
            work.wait()
        self.newest = self.weights

    def tensors(self):
        return self.weights

    def arrays(self):
        return {name: tensor.numpy() for name, tensor in self.weights.items()}

    def take(self, weights):
        self.newest = weights


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ray = local_ray.start(object_store_memory=4 << 30)
    store = f"{os.environ['XDG_RUNTIME_DIR']}/store"
    trainer, worker = (ray.remote(Side).remote(rank, store) for rank in range(2))
    methods = {
        "ranklink": lambda version: [trainer.push.remote(version), worker.receive.remote()],
        "Gloo's broadcast": lambda _: [trainer.broadcast.remote(), worker.broadcast.remote()],
        "Ray's object store": lambda _: worker.take.remote(trainer.tensors.remote()),
        "The same, as NumPy views": lambda _: worker.take.remote(trainer.arrays.remote()),
    }
    times, version = {name: [] for name in methods}, 1
    for _ in range(WARM_UP + ROUNDS):
        for name, method in methods.items():
            ray.get(trainer.mark.remote(version := version + 1))
            started = time.perf_counter()
            ray.get(method(version))
            times[name].append(time.perf_counter() - started)
            assert ray.get(worker.marks.remote()) == {version}
            ray.get(worker.take.remote(None))
    ours, rows = times["ranklink"][WARM_UP:], []
    for name, all_times in times.items():
        kept = all_times[WARM_UP:]
        ratio = statistics.median(theirs / mine for theirs, mine in zip(kept, ours, strict=True))
        rows.append([name, f"{statistics.median(kept) * 1e3:.0f}", f"{ratio:.1f}"])
    print_table(("method", "ms", "times ranklink's"), rows)


if __name__ == "__main__":
    main()
