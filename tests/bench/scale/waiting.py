"""What a rank uses of a core, with all its threads, while it waits a second for its peer."""

import statistics
import time
from functools import partial

import numpy as np

import ranklink
from ranklink.cli.output import print_table
from tests.bench.scale.harness import Team, daemons, placed

ROUNDS = 3
CALLS = {
    "recv": lambda group, data: group.send(data, 0) if group.rank else group.recv(data, 1),
    "all_reduce": lambda group, data: group.all_reduce(data),
}


def work(nodes, transport, rank):
    with ranklink.init(**placed(nodes, rank, 2), transport=transport) as group:
        group.barrier()
        for call in CALLS.values():
            for _ in range(ROUNDS):
                time.sleep(rank)
                cpu, started = time.process_time(), time.monotonic()
                call(group, np.zeros(2, np.float32))
                yield (time.process_time() - cpu) / (time.monotonic() - started)


def main():
    rows = []
    with daemons(1) as nodes:
        for transport in ("shm", "tcp"):
            with Team(partial(work, nodes, transport), 2) as team:
                shares = [
                    statistics.median(team.step()[1][0] for _ in range(ROUNDS)) for _ in CALLS
                ]
            rows.append([transport, *(f"{100 * share:.2f}%" for share in shares)])
    print_table(("share of a core", *CALLS), rows)


if __name__ == "__main__":
    main()
