"""What matching and idle waiting cost rank 0. Run it with `ranklink run -n 3`."""

import asyncio
import time
from contextlib import contextmanager

import ranklink

COUNTS = (4000, 40_000)
IDLE_RECEIVES, IDLE_SECONDS = 5000, 2


@contextmanager
def timed(group, label):
    started = time.process_time()
    yield
    if group.rank == 0:
        print(f"{label}: {time.process_time() - started:.3f} s of CPU")


async def match(group, count, is_posted):
    """Ranks 1 and 2 share a tag, and what is looked for always lies behind the other's entries."""

    def receive(sources):
        return [group.irecv(bytearray(1), rank) for rank in sources for _ in range(count // 2)]

    works = []
    await group.barrier()
    with timed(group, f"{count} {'posted receives' if is_posted else 'unexpected messages'}"):
        if group.rank == 0 and is_posted:
            works = receive([1, 2])
        for sender in (2, 1):
            await group.barrier()
            if group.rank == sender:
                works = [group.isend(b"x", 0) for _ in range(count // 2)]
        await group.barrier()
        if group.rank == 0 and not is_posted:
            works = receive([1, 2])
        for work in works:
            await work


async def idle(group):
    if group.rank == 0:
        receives = asyncio.gather(*(group.recv(bytearray(1), 1) for _ in range(IDLE_RECEIVES)))
        await asyncio.sleep(3)
        with timed(group, f"{IDLE_RECEIVES} idle receives, in {IDLE_SECONDS} s"):
            await asyncio.sleep(IDLE_SECONDS)
    await group.barrier()
    if group.rank == 0:
        await receives
    for _ in range(IDLE_RECEIVES if group.rank == 1 else 0):
        await group.send(b"x", 0)


async def main():
    async with ranklink.aio.init() as group:
        for is_posted in (True, False):
            for count in COUNTS:
                await match(group, count, is_posted)
        await idle(group)


if __name__ == "__main__":
    asyncio.run(main())
