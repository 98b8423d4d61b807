from contextlib import contextmanager

import numpy as np

import ranklink


class Library:
    def __init__(self):
        self.group = ranklink.init()
        self.rank, self.size = self.group.rank, self.group.size
        self.barrier, self.close = self.group.barrier, self.group.close

    def ping_pong(self, data, inbox):
        send, recv, peer = self.group.send, self.group.recv, 1 - self.rank

        def run(repeats):
            if peer:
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

    def all_reduce(self, buffer):
        all_reduce = self.group.all_reduce

        def run(repeats):
            for _ in range(repeats):
                all_reduce(buffer)

        return run
