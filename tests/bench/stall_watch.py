"""What it costs a daemon to watch a healthy job for stalls.

python -m tests.bench.stall_watch [--ranks N] [--seconds S]
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.tools import forks
from tests.tools.daemons import Daemon
from tests.tools.ranks import Flags, Launcher, each

# The first is never reached, which gives the daemon's cost without watching.
STALL_AFTER = (3600, 10, 0.5)


def cpu_seconds(pid):
    """Of the thread that runs the event loop."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def share(directory, stall_after, size, seconds):
    """Of one core. All ranks but one show a wait nearly all the time, which is the worst case."""
    flags = Flags(directory)

    def rank(group):
        group.barrier()
        flags.set(f"ready-{group.rank}")
        while True:
            time.sleep(0.2 * (group.rank == 0))
            group.barrier()

    with ExitStack() as stack:
        daemon = Daemon(directory / "node", f"--stall-after={stall_after}").start()
        launcher = Launcher(directory, lambda: [daemon], {})
        stack.callback(launcher.close)
        stack.callback(daemon.stop)
        launcher.start(rank, size).wait_for(flags, *each("ready", range(size)))
        time.sleep(2)
        before = cpu_seconds(daemon.process.pid)
        time.sleep(seconds)
        return (cpu_seconds(daemon.process.pid) - before) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    for stall_after in STALL_AFTER:
        with tempfile.TemporaryDirectory(prefix="rl", dir="/tmp") as directory:
            used = share(Path(directory), stall_after, arguments.ranks, arguments.seconds)
        print(f"stall_after {stall_after:>4}: {used:.2%} of a core", flush=True)
    forks.stop_servers()


if __name__ == "__main__":
    main()
