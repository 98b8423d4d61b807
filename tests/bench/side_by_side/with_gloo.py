import os

import torch
import torch.distributed as dist


class Library:
    def __init__(self):
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = f"file://{os.environ['STORE']}"
        dist.init_process_group("gloo", store, world_size=self.size, rank=self.rank)
        self.barrier, self.close = dist.barrier, dist.destroy_process_group

    def ping_pong(self, data, inbox):
        data, inbox, peer = torch.from_numpy(data), torch.from_numpy(inbox), 1 - self.rank

        def run(repeats):
            for _ in range(repeats):
                dist.send(data, peer) if peer else dist.recv(inbox, peer)
                dist.recv(inbox, peer) if peer else dist.send(data, peer)

        return run

    def all_reduce(self, buffer):
        tensor = torch.from_numpy(buffer)

        def run(repeats):
            for _ in range(repeats):
                dist.all_reduce(tensor)

        return run
