"""The two ranks of `ranklink bench`."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ranklink

Bytes = NDArray[np.uint8]

_BATCHES = 5


def _ping_pong(channel: ranklink.Channel, data: Bytes, inbox: Bytes, repeats: int) -> int:
    send, recv = channel.send, channel.recv
    if channel.role == "server":
        for _ in range(repeats):
            send(data)
            recv(inbox)
    else:
        for _ in range(repeats):
            recv(inbox)
            send(data)
    return 2 * repeats


def _put(
    channel: ranklink.Channel, data: Bytes, remote: ranklink.RemoteRegion, repeats: int
) -> int:
    if channel.role == "server":
        put = channel.put
        for _ in range(repeats):
            put(data, remote)
        channel.notify(0)
    else:
        channel.wait(0)
    return repeats


def _time(group: ranklink.Group, batch: Callable[[int], int], seconds: float) -> float:
    """The median, over several batches, of the mean time of one transfer."""

    def timed(repeats: int) -> tuple[float, int]:
        group.barrier()
        started = time.perf_counter()
        transfers = batch(repeats)
        elapsed = np.array([time.perf_counter() - started])
        # Both ranks must choose the same number of repeats.
        group.send(elapsed, 1) if group.rank == 0 else group.recv(elapsed, 0)
        return float(elapsed[0]), transfers

    timed(1)
    repeats = 1
    while timed(repeats)[0] < seconds / _BATCHES / 2:
        repeats *= 2
    samples = [timed(repeats) for _ in range(_BATCHES)]
    return statistics.median(elapsed / transfers for elapsed, transfers in samples)


def _pattern(rank: int, nbytes: int) -> Bytes:
    return np.random.default_rng(rank).integers(256, size=nbytes, dtype=np.uint8)


def _measure(
    group: ranklink.Group, transport: str, nbytes: int, seconds: float
) -> Iterator[dict[str, Any]]:
    peer = 1 - group.rank
    data, inbox = _pattern(group.rank, nbytes), np.empty(nbytes, np.uint8)
    region = group.register(inbox, "inbox")
    channel = group.create_channel(peer, "bench", transport=transport, memory=[region])
    batches = {
        "ping-pong": partial(_ping_pong, channel, data, inbox),
        "put": partial(_put, channel, data, channel.remote("inbox")),
    }
    for operation, batch in batches.items():
        inbox[:] = 0
        each = _time(group, batch, seconds)
        has_received = operation == "ping-pong" or group.rank == 1
        if has_received and not np.array_equal(inbox, _pattern(peer, nbytes)):
            sys.exit(f"{operation} of {nbytes} bytes over {transport} delivered wrong data")
        yield {
            "transport": transport,
            "operation": operation,
            "bytes": nbytes,
            "microseconds": each * 1e6,
            "gb_per_second": nbytes / each / 1e9,
        }
    group.barrier()
    channel.destroy()
    region.close()


def main(settings: dict[str, Any], path: Path) -> None:
    with ranklink.init() as group:
        results = [
            result
            for transport in settings["transports"]
            for nbytes in settings["sizes"]
            for result in _measure(group, transport, nbytes, settings["seconds"])
        ]
        if group.rank == 0:
            path.write_text(json.dumps(results))


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]), Path(sys.argv[2]))
    except ranklink.Error as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
