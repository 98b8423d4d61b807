"""A rank of kill_to_shrunk. All reduce in a loop, until the last rank kills itself."""

import os
import signal
import sys
import time
from itertools import count
from pathlib import Path

import numpy as np

team, directory = sys.argv[1], Path(sys.argv[2])
WARM_UP = 50
# Start-ups and exits would take the CPU from what is measured.
SETTLING_SECONDS = 0.3


def reduce_until_it_fails(rank, size, all_reduce):
    for step in count():
        if step == WARM_UP // 2:
            time.sleep(SETTLING_SECONDS)
        if step == WARM_UP and rank == size - 1:
            with (directory / "killed").open("wb", buffering=0) as file:
                file.write(b"%f" % time.monotonic())
                os.kill(os.getpid(), signal.SIGKILL)
        all_reduce(np.ones(1))


def finish(rank, size, all_reduce):
    all_reduce(total := np.ones(1))
    ended = time.monotonic()
    assert total[0] == size
    time.sleep(SETTLING_SECONDS)
    (directory / f"reduced-{rank}").write_text(str(ended))


def with_ranklink():
    import ranklink

    with ranklink.init() as group:
        try:
            reduce_until_it_fails(group.rank, group.size, group.all_reduce)
        except ranklink.PeerLost:
            small = group.shrink()
        finish(small.rank, group.size - 1, small.all_reduce)


def with_ulfm():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    try:
        reduce_until_it_fails(world.rank, world.size, lambda x: world.Allreduce(MPI.IN_PLACE, x))
    except MPI.Exception:
        world.Revoke()
        small = world.Shrink()
    finish(small.rank, world.size - 1, lambda x: small.Allreduce(MPI.IN_PLACE, x))


def with_torchrun():
    import torch
    import torch.distributed as dist

    # The agent's store still has the addresses of the first attempt.
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(attempt, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    run = reduce_until_it_fails if attempt == "0" else finish
    run(rank, size, lambda x: dist.all_reduce(torch.from_numpy(x)))


{"ranklink": with_ranklink, "ulfm": with_ulfm, "torchrun": with_torchrun}[team]()
