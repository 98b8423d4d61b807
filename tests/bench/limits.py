"""What the machine itself can do, with no library in the way."""

import os
import socket
import statistics
import time
from contextlib import suppress
from functools import partial

import numpy as np

MIB = 1 << 20


def microseconds(call, repeats):
    times = []
    for _ in range(7):
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        times.append((time.perf_counter() - started) / repeats * 1e6)
    return statistics.median(times)


def move(call, view):
    while view:
        with suppress(BlockingIOError):
            view = view[call(view) :]


def tcp_ping_pong(nbytes, repeats):
    """Half a round trip, with both ends polling."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        ends = socket.create_connection(server.getsockname()), server.accept()[0]
    child = os.fork()
    end, view = ends[bool(child)], np.ones(nbytes, np.uint8).data
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    end.setblocking(False)
    calls = (end.send, end.recv_into) if child else (end.recv_into, end.send)
    took = microseconds(lambda: [move(call, view) for call in calls], repeats) / 2
    if not child:
        os._exit(0)
    os.waitpid(child, 0)
    for each in ends:
        each.close()
    return took


for size, count in ((MIB, 100), (64 * MIB, 2)):
    copy = partial(np.copyto, np.ones(size, np.uint8), np.ones(size, np.uint8))
    print(
        f"{size // MIB} MiB: a copy on one core {microseconds(copy, count):,.0f} µs, "
        f"a bare TCP ping-pong {tcp_ping_pong(size, count):,.0f} µs"
    )
