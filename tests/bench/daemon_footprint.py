"""What an idle daemon costs, how soon it is ready, and what short jobs leave behind in it.

python -m tests.bench.daemon_footprint [--jobs N] [--idle SECONDS] [--starts N]
"""

import argparse
import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil

import ranklink
from tests.tools.daemons import PATIENCE, Daemon, eventually
from tests.tools.probes import Probes

SCRAPE_SECONDS = 15
# More than the ended jobs that a daemon remembers for `ranklink why`.
WARMING_JOBS = 200


def seconds_to_ready(daemon, manager):
    started = time.monotonic()
    daemon.start(wait=False)
    while not manager.recv(4096).startswith(b"READY=1"):
        pass
    return time.monotonic() - started


def idle_share(process, probes, seconds):
    """Of one core, while Prometheus scrapes it."""
    before, started = sum(process.cpu_times()[:2]), time.monotonic()
    while (left := started + seconds - time.monotonic()) > 0:
        probes.get("/metrics")
        time.sleep(min(left, SCRAPE_SECONDS))
    return (sum(process.cpu_times()[:2]) - before) / (time.monotonic() - started)


def run_jobs(daemon, numbers):
    """Each has two ranks, threads of this process, that use a channel of each transport."""

    def rank(number, me):
        options = {"job": f"short-{number}", "run_dir": daemon.run_dir, "timeout": PATIENCE}
        with ranklink.init(rank=me, world_size=2, **options) as group:
            for transport in ("shm", "tcp"):
                channel = group.create_channel(1 - me, transport, transport=transport)
                channel.send(b"hello")
                channel.recv(bytearray(5))

    with ThreadPoolExecutor(2) as pool:
        for number in numbers:
            list(pool.map(rank, (number, number), range(2)))


def show_holdings(label, process, probes):
    eventually(lambda: probes.value("ranks") == 0)
    # The last connections are still closing.
    time.sleep(0.5)
    memory = process.memory_info().rss / 2**20
    print(
        f"{label:<24} {memory:6.1f} MiB   {process.num_fds()} descriptors   "
        f"{process.num_threads()} threads"
    )


def measure(jobs, idle, starts):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rl", dir="/tmp")))
        manager = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        manager.bind(str(directory / "notify"))
        manager.settimeout(PATIENCE)
        probes, environment = Probes(), ("env", f"NOTIFY_SOCKET={directory / 'notify'}")
        daemon = Daemon(directory / "node", *probes.flags, prefix=environment)
        stack.callback(daemon.stop)
        times = [seconds_to_ready(daemon, manager)]
        for _ in range(starts - 1):
            daemon.stop()
            times.append(seconds_to_ready(daemon, manager))
        print(f"{'ready':<24} {statistics.median(times):6.2f} s     worst {max(times):.2f} s")
        process = psutil.Process(daemon.process.pid)
        print(f"{'idle CPU':<24} {100 * idle_share(process, probes, idle):6.2f} % of a core")
        show_holdings("idle", process, probes)
        warming = min(WARMING_JOBS, jobs)
        run_jobs(daemon, range(warming))
        show_holdings(f"after {warming:,} jobs", process, probes)
        run_jobs(daemon, range(warming, warming + jobs))
        show_holdings(f"after {jobs:,} more", process, probes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--idle", type=int, default=30, metavar="SECONDS")
    parser.add_argument("--starts", type=int, default=10)
    arguments = vars(parser.parse_args())
    for name, value in arguments.items():
        if value < 1:
            parser.error(f"--{name} is {value}; expected at least 1")
    measure(**arguments)


if __name__ == "__main__":
    main()
