"""Rank 0 resets a channel's connection, and each rank prints what became of the channel."""

import ctypes
from pathlib import Path

import ranklink


def descriptors():
    return {int(path.name) for path in Path("/proc/self/fd").iterdir() if path.is_socket()}


with ranklink.init() as job:
    job.barrier()
    before = descriptors()
    channel = job.create_channel(1 - job.rank, "cut")
    job.barrier()
    try:
        if job.rank == 0:
            (number,) = descriptors() - before
            # Connecting to the address family AF_UNSPEC dissolves the connection.
            assert ctypes.CDLL(None).connect(number, bytes(16), 16) == 0
            channel.notify(0)
        channel.wait(0)
        channel.notify(0)
        print("healed")
    except ranklink.PeerLost as error:
        print(error.cause)
    job.barrier()
