"""What it costs a daemon to watch a healthy job, and how soon it reports one that has stalled.

python -m tests.bench.stall_watch [--ranks N] [--seconds S]
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.tools import forks
from tests.tools.daemons import Daemon, watching
from tests.tools.inside import freeze, thaw
from tests.tools.ranks import Flags, Launcher, each
from tests.tools.stalls import next_kind, next_stall, run_then_deadlock

# The first is never reached, which gives the daemon's cost without watching.
STALL_AFTER = (3600, 10, 0.5)
TRIALS = 5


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


def delays(directory):
    """Seconds from a freeze and from a deadlock to their events, when stall_after is 0.5."""
    flags = Flags(directory)
    with ExitStack() as stack:
        daemon = Daemon(directory / "node", "--stall-after=0.5").start()
        launcher = Launcher(directory, lambda: [daemon], {})
        stack.callback(launcher.close)
        stack.callback(daemon.stop)
        job = launcher.start(lambda group: run_then_deadlock(group, flags), 4)
        job.wait_for(flags, *each("running", range(4)))
        reader = stack.enter_context(watching(daemon, "--json"))
        began = time.time()
        freeze(job.ranks[3].pid)
        frozen = next_stall(reader, (3, "frozen"))["time"] - began
        thaw(job.ranks[3].pid)
        next_kind(reader)
        began = time.time()
        flags.set("deadlock")
        deadlock = next_stall(reader, (1, "deadlock"), (2, "deadlock"))["time"] - began
        flags.set("seen")
        job.results()
    return frozen, deadlock


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    for stall_after in STALL_AFTER:
        with tempfile.TemporaryDirectory(prefix="rl", dir="/tmp") as directory:
            used = share(Path(directory), stall_after, arguments.ranks, arguments.seconds)
        print(f"stall_after {stall_after:>4}: {used:.2%} of a core", flush=True)
    trials = []
    for _ in range(TRIALS):
        with tempfile.TemporaryDirectory(prefix="rl", dir="/tmp") as directory:
            trials.append(delays(Path(directory)))
    for name, seconds in zip(("frozen", "deadlock"), zip(*trials, strict=True), strict=True):
        print(f"{name}: reported after {min(seconds):.2f} to {max(seconds):.2f} s")
    forks.stop_servers()


if __name__ == "__main__":
    main()
