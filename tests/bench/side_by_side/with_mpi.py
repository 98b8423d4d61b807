from contextlib import contextmanager

import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD


class Library:
    rank, size, barrier, close = WORLD.rank, WORLD.size, WORLD.Barrier, staticmethod(MPI.Finalize)

    def ping_pong(self, data, inbox):
        send, recv, peer = WORLD.Send, WORLD.Recv, 1 - self.rank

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
        if memory == "allocated":
            window = MPI.Win.Allocate(nbytes, comm=WORLD)
        else:
            window = MPI.Win.Create(np.empty(nbytes, np.uint8), comm=WORLD)
        # One put with an indexed type is as fast as a loop of puts, or faster.
        blocks = MPI.BYTE.Create_indexed_block(data.size // len(offsets), offsets.tolist()).Commit()
        put, flush, scattered = window.Put, window.Flush, (0, 1, blocks)
        window.Lock_all()

        def run(repeats):
            if self.rank == 0 and len(offsets) == 1:
                for _ in range(repeats):
                    put(data, 1)
                    flush(1)
            elif self.rank == 0:
                for _ in range(repeats):
                    put([data, MPI.BYTE], 1, scattered)
                    flush(1)
            WORLD.Barrier()

        yield np.frombuffer(window.tomemory(), np.uint8), run
        window.Unlock_all()
        window.Free()
        blocks.Free()

    def all_reduce(self, buffer):
        all_reduce, in_place = WORLD.Allreduce, MPI.IN_PLACE

        def run(repeats):
            for _ in range(repeats):
                all_reduce(in_place, buffer)

        return run
