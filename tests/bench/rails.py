"""One large transfer over two links shaped 2:1, against their sum. It needs root.

python -m tests.bench.rails [MEGABITS of the narrower link ...]
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from ranklink.cli.keygen import write_key
from tests.tools.daemons import Daemon
from tests.tools.inside import pattern
from tests.tools.network import Network, shaped_rails
from tests.tools.rail_tables import write_table
from tests.tools.ranks import Launcher

TARGET = 0.85
TRIALS = 5


def measure(megabits):
    """Returns the rate of each trial in Mb/s. A trial takes about a second."""
    nbytes = 3 * megabits * 10**6 // 8

    def rank(group):
        channel, data = group.create_channel(1 - group.rank, "t"), pattern(nbytes)
        inbox, rates = np.ones_like(data), []
        for _ in range(TRIALS):
            group.barrier()
            started = time.perf_counter()
            if group.rank == 0:
                channel.send(data)
            else:
                channel.recv(inbox)
                rates.append(8 * nbytes / 1e6 / (time.perf_counter() - started))
                assert np.array_equal(inbox, data)
        return rates

    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        network = stack.enter_context(closing(Network()))
        hosts, daemons = [network.add_host() for _ in range(2)], []
        table = write_table(directory / "table.json", shaped_rails(hosts, megabits))
        write_key(directory / "key")
        for number, host in enumerate(hosts):
            flag = f"--key-file={directory / 'key'}"
            daemons.append(Daemon(directory / f"node{number}", flag, listen=(), prefix=host.prefix))
            daemons[-1].address = host.address
            stack.callback(daemons[-1].start().stop)
        launch = stack.enter_context(closing(Launcher(directory, lambda: daemons, {})))
        return launch(rank, RANK_TABLE_FILE=table)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabits", type=int, nargs="*", default=[200, 1000])
    print(f"| Links, Mb/s | Median, Mb/s | Of their sum (target {TARGET:.0%}) | Worst |")
    for megabits in parser.parse_args().megabits:
        rates, total = measure(megabits), 3 * megabits
        median = statistics.median(rates)
        shares = f"{median / total:.0%} | {min(rates) / total:.0%}"
        print(f"| {2 * megabits} + {megabits} | {median:.0f} | {shares} |")


if __name__ == "__main__":
    main()
