"""New TCP channels a second: today's ranks and daemons in turns with the first release's."""

import resource
import statistics
import subprocess
from operator import truediv

from tests.bench.scale.harness import PATIENCE, daemons, placed
from tests.compat.release import COMMIT, PYTHONS

ROUNDS = 7
BATCH = 2000
# The first batch only warms up.
RANK = """
import time, ranklink
with ranklink.init(**{place}) as group:
    for tag in ("warm", "timed"):
        specs = [ranklink.ChannelSpec(1 - group.rank, tag, reuse_index=n) for n in range({batch})]
        group.barrier()
        started = time.perf_counter()
        made = group.create_channels(specs)
        group.barrier()
        seconds = time.perf_counter() - started
        assert all(each.transport == "tcp" and not each.reused for each in made)
    print(seconds)
"""


def rate(python):
    with daemons(2, python=python) as nodes:
        places = (placed(nodes, n, 2) | {"run_dir": str(nodes[n].run_dir)} for n in range(2))
        commands = ([python, "-c", RANK.format(place=each, batch=BATCH)] for each in places)
        ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        return BATCH / max(float(rank.communicate(timeout=PATIENCE)[0]) for rank in ranks)


def main():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    rounds = [(rate(PYTHONS["new"]), rate(PYTHONS["old"])) for _ in range(ROUNDS)]
    new, old = zip(*rounds, strict=True)
    print(
        f"{statistics.median(new):,.0f} new channels a second, and {statistics.median(old):,.0f} "
        f"in {COMMIT}: {statistics.median(map(truediv, new, old)):.2f} times (target: 2.5)"
    )


if __name__ == "__main__":
    main()
