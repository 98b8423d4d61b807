from contextlib import contextmanager

import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD


class Library:
    rank, size, barrier, close = WORLD.rank, WORLD.size, WORLD.Barrier, staticmethod(MPI.Finalize)

    def ping_pong(self, data, inbox):
        send, recv, peer = WORLD.Send, WORLD.Recv, self.rank ^ 1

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

    def collective(self, work, out, data):
        def of(root):
            own = (MPI.IN_PLACE, out) if root == self.rank else (out, None)
            return {
                "barrier": (WORLD.Barrier,),
                "all_reduce": (WORLD.Allreduce, MPI.IN_PLACE, out),
                "reduce": (WORLD.Reduce, *own, MPI.SUM, root),
                "broadcast": (WORLD.Bcast, out, root),
                "all_gather": (WORLD.Allgather, data, out),
                "reduce_scatter": (WORLD.Reduce_scatter_block, data, out),
                "gather": (WORLD.Gather, data, out, root),
                "scatter": (WORLD.Scatter, data, out, root),
                "all_to_all": (WORLD.Alltoall, data, out),
            }[work]

        call, calls = of(0)[0], [of(root)[1:] for root in range(self.size)]

        def run(roots):
            for root in roots:
                call(*calls[root])

        return run
