"""How long a TCP connection that is reset holds an all_reduce up.

python -m tests.bench.reset_to_resume [TRIALS]
"""

import argparse
import statistics
import sys
import time

import numpy as np

from tests.bench.kill_to_error import two_nodes
from tests.tools.inside import connections, reset

TARGET_SECONDS = 0.05
SIZES = {"8 B": 8, "1 MiB": 1 << 20, "16 MiB": 16 << 20}


def trials_of(group, nbytes, trials):
    """The seconds that each all_reduce took beyond the usual. The ranks take turns to reset."""
    values, usual, disturbed = np.zeros(nbytes // 4, np.float32), [], []
    group.barrier()
    for trial in range(trials):
        for times in (usual, disturbed):
            (connection,) = connections()
            group.barrier()
            started = time.perf_counter()
            work = None
            if times is disturbed and group.rank == trial % 2:
                # A large one is then under way. A small one might have ended already.
                work = group.all_reduce(values, async_op=True) if nbytes > 8 else None
                reset(connection)
            work.wait() if work else group.all_reduce(values)
            group.barrier()
            times.append(time.perf_counter() - started)
    return [seconds - statistics.median(usual) for seconds in disturbed]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trials", nargs="?", type=int, default=50)
    trials = parser.parse_args().trials
    if trials < 1:
        parser.error(f"trials is {trials}; expected at least 1")
    with two_nodes() as (launch, _, _):
        results, _ = launch(lambda group: [trials_of(group, n, trials) for n in SIZES.values()])
    print(f"2 ranks on 2 nodes, {trials} trials")
    for label, seconds in zip(SIZES, results, strict=True):
        median, worst = 1000 * statistics.median(seconds), 1000 * max(seconds)
        print(f"in an all_reduce of {label:<8} median {median:6.1f} ms   worst {worst:6.1f} ms")
    if max(map(statistics.median, results)) >= TARGET_SECONDS:
        sys.exit(f"a reset should cost less than {1000 * TARGET_SECONDS:.0f} ms")


if __name__ == "__main__":
    main()
