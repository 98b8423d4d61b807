"""A tour of channels, round a ring of ranks: ranklink run -n 4 -- python demo.py"""

import json
import time

import numpy as np
from numpy.typing import NDArray

import ranklink

COUNT = 1 << 20
REPEATS = 20
ROW_BYTES = 256


def weights_of(rank: int) -> NDArray[np.float32]:
    return np.arange(COUNT, dtype=np.float32) + rank


def check(what: str, data: NDArray[np.float32], sender: int) -> None:
    if not np.array_equal(data, weights_of(sender)):
        raise SystemExit(f"{what} from rank {sender} is wrong")


def speed(started: float) -> str:
    return f"{REPEATS * COUNT * 4 / (time.perf_counter() - started) / 1e9:.1f} GB/s"


def tour(group: ranklink.Group) -> list[str]:
    """Moves data to the next rank and from the previous one, and returns a row of the table."""
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    mine = weights_of(group.rank)
    outbound, inbound = group.create_channels(
        [ranklink.ChannelSpec(after, "ring"), ranklink.ChannelSpec(before, "ring")]
    )

    # Asking again returns the same channel.
    again = group.create_channel(after, "ring")
    if not (again.reused and again.id == outbound.id):
        raise SystemExit("the channel was not reused")

    # Publishing memory is one-sided, and so is writing to it.
    inbox = group.allocate(mine.nbytes, "inbox")
    inbound.update_mem(add=[inbox])
    theirs = outbound.remote("inbox")
    outbound.put(mine, theirs)
    started = time.perf_counter()
    for _ in range(REPEATS):
        outbound.put(mine, theirs)
    put_speed = speed(started)
    outbound.notify(0)
    inbound.wait(0)
    check("the put", inbox.array(np.float32), before)

    received = np.empty_like(mine)
    started = time.perf_counter()
    for _ in range(REPEATS):
        sending = outbound.send(mine, async_op=True)
        inbound.recv(received)
        sending.wait()
    send_speed = speed(started)
    check("the message", received, before)

    group.barrier()
    outbound.destroy()
    inbound.destroy()
    return [
        str(group.rank),
        outbound.name,
        outbound.role,
        outbound.transport,
        put_speed,
        send_speed,
    ]


def main() -> None:
    with ranklink.init() as group:
        if group.size < 2:
            raise SystemExit("start two ranks or more: ranklink run -n 4 -- python demo.py")
        row = tour(group)
        if group.rank != 0:
            group.send(json.dumps(row).encode().ljust(ROW_BYTES), dst=0)
            return
        rows = [["rank", "channel", "role", "transport", "put", "send"], row]
        for rank in range(1, group.size):
            text = bytearray(ROW_BYTES)
            group.recv(text, src=rank)
            rows.append(json.loads(text))
        for row in rows:
            print("{:<5} {:<11} {:<7} {:<10} {:>10} {:>10}".format(*row))
        print(f"{group.size} ranks moved and checked their data")


if __name__ == "__main__":
    main()
