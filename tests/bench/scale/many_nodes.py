"""64 real daemons with 2 ranks each: a join, an all-reduce and a death.

The join's bytes are set beside those of `largest`, which simulates it.
"""

import os
import re
import subprocess
import threading
import time
from functools import partial

import numpy as np
import psutil

import ranklink
from ranklink.cli.output import print_table
from tests.bench.scale import largest
from tests.bench.scale.harness import Team, cpu_seconds, daemons, placed
from tests.tools.inside import raises
from tests.tools.probes import Probes

NODES = 64
RANKS = 2 * NODES
VICTIM = 77
# Long enough for every rank to be asleep in its receive.
SETTLING_SECONDS = 1


def work(nodes, rank):
    with ranklink.init(**placed(nodes, rank, RANKS)) as group:
        yield
        for _ in range(2):
            values = np.full(1024, rank, np.float32)
            group.all_reduce(values)
            yield bool((values == sum(range(RANKS))).all())
        with raises(ranklink.PeerLost, cause="died", ranks=[VICTIM]):
            group.recv(bytearray(1))
        yield time.monotonic()


def link_bytes(node):
    """Received and sent, as the kernel has counted them."""
    listed = subprocess.check_output(["ss", "-Htin", "src", node.address], text=True)
    return [
        sum(map(int, re.findall(rf"bytes_{way}:(\d+)", listed))) for way in ("received", "sent")
    ]


def probe(probes, waits, is_over):
    while not is_over.wait(0.01):
        started = time.monotonic()
        assert probes.get("/healthz")[0] == 200
        waits.append(time.monotonic() - started)


def main():
    rows, probes, waits, is_over = [], Probes(), [], threading.Event()
    with (
        daemons(NODES, first_flags=probes.flags) as nodes,
        Team(partial(work, nodes), RANKS) as team,
    ):
        pids = [node.process.pid for node in nodes]
        # The root and its prober get a core to themselves, as they would on a node of their own.
        first, *others = sorted(os.sched_getaffinity(0))
        for process in (*(node.process for node in nodes[1:]), *team.processes):
            for thread in psutil.Process(process.pid).threads():
                os.sched_setaffinity(thread.id, others or [first])
        prober = threading.Thread(target=probe, args=(probes, waits, is_over), daemon=True)
        prober.start()

        def step(name, seconds_of):
            before = list(map(cpu_seconds, pids))
            waits.clear()
            seconds = seconds_of(*team.step())
            root, *others = (cpu_seconds(pid) - was for pid, was in zip(pids, before, strict=True))
            times = seconds, root, np.mean(others), max(waits, default=0)
            rows.append([name, *(f"{1000 * each:.0f}" for each in times)])

        def checked(seconds, sums):
            assert all(sums)
            return seconds

        killed = []

        def kill():
            killed.append(time.monotonic())
            team.kill(VICTIM)

        step("init", lambda seconds, _: seconds)
        received, sent = link_bytes(nodes[0])
        step("the first all_reduce, with its channels", checked)
        step("the second", checked)
        threading.Timer(SETTLING_SECONDS, kill).start()
        step("SIGKILL to the last survivor's error", lambda _, heard: max(heard) - killed[0])
        is_over.set()
        prober.join()
        memory = psutil.Process(pids[0]).memory_info().rss / 2**20
    headings = "ms", "root's CPU ms", "another's", "root's slowest probe, ms"
    print_table((f"{RANKS} ranks, {NODES} nodes", *headings), rows)
    simulated, _, _ = largest.join(RANKS, RANKS // NODES)
    print(f"in init, the root received {received:,} bytes and sent {sent:,}")
    print(f"simulated, without handshakes and pings: {simulated.received:,} and {simulated.sent:,}")
    print(f"the root takes {memory:.0f} MiB")


if __name__ == "__main__":
    main()
