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
        data, inbox, peer = torch.from_numpy(data), torch.from_numpy(inbox), self.rank ^ 1

        def run(repeats):
            for _ in range(repeats):
                dist.send(data, peer) if peer % 2 else dist.recv(inbox, peer)
                dist.recv(inbox, peer) if peer % 2 else dist.send(data, peer)

        return run

    def collective(self, work, out, data):
        assert work == "all_reduce"
        tensor = torch.from_numpy(out)

        def run(roots):
            for _ in roots:
                dist.all_reduce(tensor)

        return run
