"""64 real daemons with 2 ranks each: a join, an all-reduce and a death."""

import threading
import time
from functools import partial

import numpy as np
import psutil

import ranklink
from ranklink.cli.output import print_table
from tests.bench.scale.harness import Team, cpu_seconds, daemons, placed
from tests.tools.inside import raises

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


def main():
    rows = []
    with daemons(NODES) as nodes, Team(partial(work, nodes), RANKS) as team:
        pids = [node.process.pid for node in nodes]

        def step(name, seconds_of):
            before = list(map(cpu_seconds, pids))
            seconds = seconds_of(*team.step())
            root, *others = (cpu_seconds(pid) - was for pid, was in zip(pids, before, strict=True))
            rows.append([name, *(f"{1000 * s:.0f}" for s in (seconds, root, np.mean(others)))])

        def checked(seconds, sums):
            assert all(sums)
            return seconds

        killed = []

        def kill():
            killed.append(time.monotonic())
            team.kill(VICTIM)

        step("init", lambda seconds, _: seconds)
        step("the first all_reduce, with its channels", checked)
        step("the second", checked)
        threading.Timer(SETTLING_SECONDS, kill).start()
        step("SIGKILL to the last survivor's error", lambda _, heard: max(heard) - killed[0])
        memory = psutil.Process(pids[0]).memory_info().rss / 2**20
    print_table((f"{RANKS} ranks, {NODES} nodes", "ms", "root's CPU ms", "another's"), rows)
    print(f"the root takes {memory:.0f} MiB")


if __name__ == "__main__":
    main()
