"""1 MiB puts against ib_write_bw, in turns, between the same two Soft-RoCE devices.

tests/tools/rdma-vm python -m tests.bench.rdma_put
"""

import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import psutil

from ranklink.cli.keygen import write_key
from tests.tools.daemons import Daemon, eventually, free_port
from tests.tools.inside import pattern
from tests.tools.patience import JOB_PATIENCE
from tests.tools.ranks import Launcher
from tests.tools.soft_roce import Cable

TARGET = 0.8
ROUNDS = 5
MIB = 1 << 20
PUTS = 100


def perftest():
    """MiB/s. It times with the cycle counter, which an emulated guest has too."""
    port = free_port()
    command = [
        "ib_write_bw",
        "-F",
        "-x1",
        f"-s{MIB}",
        f"-n{PUTS}",
        f"-p{port}",
        "--output=bandwidth",
    ]
    with subprocess.Popen([*command, "-drxe1"], stdout=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: psutil.Process(server.pid).net_connections("tcp"))
            client = [*command, "-drxe0", "127.0.0.1"]
            return float(subprocess.check_output(client, timeout=JOB_PATIENCE).split()[-1])
        finally:
            server.kill()


def puts(launch):
    """MiB/s with the puts queued, as ib_write_bw's are, and with one at a time."""

    def rank(group):
        region, data = group.allocate(MIB, "r"), pattern(MIB)
        channel = group.create_channel(1 - group.rank, "t", memory=[region], transport="rdma")
        if group.rank == 1:
            channel.wait(0)
            assert np.array_equal(region.array(), data)
            return None
        remote, source = channel.remote("r"), region.array()
        source[:] = data
        channel.put(source, remote)
        started = time.perf_counter()
        for work in [channel.put(source, remote, async_op=True) for _ in range(PUTS)]:
            work.wait()
        between = time.perf_counter()
        for _ in range(PUTS):
            channel.put(source, remote)
        rates = PUTS / (between - started), PUTS / (time.perf_counter() - between)
        channel.notify(0)
        return rates

    return launch(rank)[0]


def main():
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        write_key(directory / "key")
        port, daemons = free_port(), []
        for number, address in enumerate(Cable(0).addresses):
            flags = f"--key-file={directory / 'key'}", f"--node-name=node{number}"
            daemons.append(
                Daemon(directory / f"node{number}", *flags, listen=[f"{address}:{port}"])
            )
            stack.callback(daemons[-1].start().stop)
        launch = stack.enter_context(closing(Launcher(directory, lambda: daemons, {})))
        rounds = [(perftest(), *puts(launch)) for _ in range(ROUNDS)]
    theirs = statistics.median(each[0] for each in rounds)
    print(f"| Puts | ranklink, MiB/s | ib_write_bw, MiB/s | Ratio (target {TARGET:.0%}) | Range |")
    for column, name in enumerate(("Queued", "One at a time"), 1):
        ours = statistics.median(each[column] for each in rounds)
        ratios = [each[column] / each[0] for each in rounds]
        spread = f"{statistics.median(ratios):.0%} | {min(ratios):.0%}-{max(ratios):.0%}"
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {spread} |")


if __name__ == "__main__":
    main()
