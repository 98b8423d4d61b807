"""A daemon with 100,000 channels on its books: its memory, its health, and the cost of one more.

No process may open that many files, so the ranks close each descriptor as it arrives.
"""

import os
import socket
import statistics
import struct
import threading
import time
from functools import partial

import grpc

from ranklink.cli.output import print_table
from ranklink.v1.channel_pb2 import CreateChannelsRequest
from tests.bench.scale.harness import PATIENCE, Team, cpu_seconds, daemons
from tests.tools.daemons import peak_mebibytes
from tests.tools.probes import check
from tests.tools.raw_rank import RawRank

CHANNELS = 100_000
STEP = 10_000
BATCH = 1000
PROBE_PAUSE = 0.05


def discard_descriptors(rank, count):
    for _ in range(count):
        ready, descriptors = rank.next("channel_ready")
        assert ready.channel.data_path
        with socket.socket(fileno=descriptors.pop()) as connection:
            # A reset leaves no port in TIME_WAIT.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        for each in descriptors:
            os.close(each)


def create(nodes, number):
    with RawRank(nodes[number % len(nodes)].run_dir) as rank:
        rank.attach()
        yield rank.join("books", number, 2, root=nodes[0].address)
        reader = threading.Thread(target=discard_descriptors, args=(rank, CHANNELS))
        reader.start()
        for first in range(0, CHANNELS, BATCH):
            indexes = range(first, first + BATCH)
            specs = [{"peer": 1 - number, "tag": "books", "reuse_index": n} for n in indexes]
            request = CreateChannelsRequest(lease=rank.lease, channels=specs, brief=True)
            made = rank.channels.CreateChannels(request, timeout=PATIENCE).channels
            assert len({it.channel.id for it in made if not it.reused}) == BATCH
            if indexes.stop % STEP == 0:
                yield
        reader.join()


def probe(nodes, _rank):
    """Asks each daemon for its health, from the first step to the second."""
    times, is_over = [], threading.Event()

    def ask(channel):
        while not is_over.wait(PROBE_PAUSE):
            started = time.monotonic()
            assert check(channel) == "SERVING"
            times.append(time.monotonic() - started)

    channels = [grpc.insecure_channel(f"unix:{node.run_dir}/api.sock") for node in nodes]
    askers = [threading.Thread(target=ask, args=(channel,)) for channel in channels]
    for asker in askers:
        asker.start()
    yield
    is_over.set()
    for asker, channel in zip(askers, channels, strict=True):
        asker.join()
        channel.close()
    yield times


def p99(times):
    return statistics.quantiles(times, n=100)[-1]


def measure(count):
    with (
        daemons(count) as nodes,
        Team(partial(probe, nodes), 1) as prober,
        Team(partial(create, nodes), 2) as team,
    ):
        pids = [node.process.pid for node in nodes]
        team.step()
        prober.step()
        costs = []
        for _ in range(CHANNELS // STEP):
            before = sum(map(cpu_seconds, pids))
            team.step()
            costs.append((sum(map(cpu_seconds, pids)) - before) / STEP)
        _, (times,) = prober.step()
        return [
            f"{max(map(peak_mebibytes, pids)):.0f}",
            *(f"{1000 * pick(times):.1f}" for pick in (statistics.median, p99, max)),
            *(f"{1e6 * cost:.0f}" for cost in (costs[0], costs[-1])),
            f"{costs[-1] / costs[0]:.2f}",
        ]


def main():
    headings = "peak MiB", "health ms", "p99", "worst", "CPU us each, first 10,000", "last", "ratio"
    rows = [["tcp, two daemons", *measure(2)], ["shm, both ends on one", *measure(1)]]
    print_table((f"{CHANNELS:,} channels", *headings), rows)


if __name__ == "__main__":
    main()
