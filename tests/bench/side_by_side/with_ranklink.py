from contextlib import contextmanager

import numpy as np

import ranklink
from tests.bench.side_by_side.cells import IN_PLACE, ROOTED


class Library:
    def __init__(self):
        self.group = ranklink.init()
        self.rank, self.size = self.group.rank, self.group.size
        self.barrier, self.close = self.group.barrier, self.group.close

    def ping_pong(self, data, inbox):
        send, recv, peer = self.group.send, self.group.recv, self.rank ^ 1

        def run(repeats):
            if peer % 2:
                for _ in range(repeats):
                    send(data, peer)
                    recv(inbox, peer)
            else:
                for _ in range(repeats):
                    recv(inbox, peer)
                    send(data, peer)

        return run

    @contextmanager
    def put(self, memory, nbytes, data, offsets):
        group, is_allocated = self.group, memory == "allocated"
        with (
            group.allocate(nbytes, "target")
            if is_allocated
            else group.register(np.empty(nbytes, np.uint8), "target") as target,
            group.register(data, "source") as source,
            group.create_channel(1 - self.rank, "puts", memory=[target]) as channel,
        ):
            put, remote = channel.put, channel.remote("target")
            lengths = np.full(len(offsets), data.size // len(offsets))
            starts = np.cumsum(lengths) - lengths

            def run(repeats):
                if self.rank == 0 and len(offsets) == 1:
                    for _ in range(repeats):
                        put(data, remote)
                elif self.rank == 0:
                    for _ in range(repeats):
                        channel.put_batch(source, remote, starts, offsets, lengths)
                group.barrier()

            yield target.array(), run
            group.barrier()

    def collective(self, work, out, data):
        buffers = () if work == "barrier" else (out,) if work in IN_PLACE else (out, data)
        call = getattr(self.group, work)
        calls = [(*buffers, root) if work in ROOTED else buffers for root in range(self.size)]

        def run(roots):
            for root in roots:
                call(*calls[root])

        return run
