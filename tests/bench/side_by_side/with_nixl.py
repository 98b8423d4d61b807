"""With no progress thread, a polling target and a prepared request, which is NIXL's fastest."""

import os
from contextlib import contextmanager

import numpy as np
import torch.distributed as dist
from nixl_cu12 import nixl_agent, nixl_agent_config

from tests.bench.side_by_side import with_gloo


def exchanged(value):
    dist.all_gather_object(values := [None, None], value)
    return values[1 - dist.get_rank()]


class Library(with_gloo.Library):
    """Gloo carries the metadata, and the barriers outside what is timed."""

    def __init__(self):
        super().__init__()
        self.agent = nixl_agent(f"agent{os.getpid()}", nixl_agent_config(enable_prog_thread=False))

    @contextmanager
    def put(self, memory, nbytes, data, offsets):
        agent, target, length = self.agent, np.empty(nbytes, np.uint8), data.size // len(offsets)
        spans = [(each.ctypes.data, each.size, 0, "") for each in (data, target)]
        registered = agent.register_memory(spans, "DRAM")
        metadata, address = exchanged((agent.get_agent_metadata(), target.ctypes.data))
        peer = agent.add_remote_agent(metadata)
        here = [(data.ctypes.data + n * length, length, 0) for n in range(len(offsets))]
        there = [(address + offset, length, 0) for offset in offsets.tolist()]
        lists = (agent.get_xfer_descs(each, "DRAM") for each in (here, there))
        request = agent.initialize_xfer("WRITE", *lists, peer)

        def run(repeats):
            for _ in range(repeats * (self.rank == 0)):
                state = agent.transfer(request)
                while state == "PROC":
                    state = agent.check_xfer_state(request)
                assert state == "DONE"
            while self.rank == 1 and not agent.get_new_notifs():
                pass
            agent.send_notif(peer, b"done")
            while self.rank == 0 and not agent.get_new_notifs():
                pass

        yield target, run
        agent.release_xfer_handle(request)
        agent.remove_remote_agent(peer)
        agent.deregister_memory(registered)
