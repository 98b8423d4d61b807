"""How soon ranks hear of a death, and how soon a restarted daemon knows its ranks again.

python -m tests.bench.kill_to_error [TRIALS]
"""

import argparse
import signal
import statistics
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import ranklink
from ranklink.cli.keygen import write_key
from tests.tools.daemons import Daemon, eventually, free_port
from tests.tools.inside import raises
from tests.tools.ranks import KILLED, Flags, Launcher, each

RANKS = 8
# Long enough for every rank to be asleep in its receive.
SETTLING_SECONDS = 0.3


def trial(launch, flags, daemons, number):
    """Returns the seconds until the last error, until status is whole, and until ready."""
    victim, daemon = number % RANKS, daemons[number % len(daemons)]

    def rank(group):
        peers = {*range(RANKS)} - {group.rank}
        group.create_channels(ranklink.ChannelSpec(peer, "t") for peer in peers)
        for peer in peers:
            group.send(b"", peer)
        for peer in peers:
            group.recv(bytearray(), peer)
        flags.set(f"{group.name}-{group.rank}")
        if group.rank == victim:
            signal.pause()
        with raises(ranklink.PeerLost, cause="died", ranks=[victim]):
            group.recv(bytearray(1), victim)
        heard = time.monotonic()
        # An exit would take the CPU from those that have yet to hear.
        time.sleep(SETTLING_SECONDS)
        return heard

    job = launch.start(rank, RANKS, on=daemons)
    job.wait_for(flags, *each(job.name, range(RANKS)))
    whole = daemon.held()
    daemon.stop(signal.SIGKILL)
    started = time.monotonic()
    daemon.start()
    ready = time.monotonic()
    eventually(lambda: daemon.held() == whole)
    restored = time.monotonic()

    time.sleep(SETTLING_SECONDS)
    killed = time.monotonic()
    job.ranks[victim].process.kill()
    heard = max(result for result in job.results() if result != KILLED)
    return heard - killed, restored - started, ready - started


@contextmanager
def two_nodes():
    """Yields a launcher, flags and the daemons."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rl", dir="/tmp")))
        write_key(directory / "key")
        port, daemons = free_port(), []
        for n in range(2):
            settings = f"--key-file={directory / 'key'}", f"--node-name=node{n}"
            listen = [f"127.0.0.{n + 2}:{port}"]
            daemons.append(Daemon(directory / f"node{n}", *settings, listen=listen).start())
            stack.callback(daemons[-1].stop)
        launch = stack.enter_context(closing(Launcher(directory, lambda: daemons, {})))
        yield launch, Flags(directory), daemons


def measure(trials):
    with two_nodes() as cluster:
        return [trial(*cluster, number) for number in range(trials)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trials", nargs="?", type=int, default=50)
    trials = parser.parse_args().trials
    if trials < 1:
        parser.error(f"trials is {trials}; expected at least 1")
    labels = (
        "SIGKILL to the last survivor's error",
        "a daemon's start until status is whole",
        "  of which until it takes calls",
    )
    print(f"{RANKS} ranks on 2 nodes, {trials} trials")
    for label, seconds in zip(labels, zip(*measure(trials), strict=True), strict=True):
        median, worst = 1000 * statistics.median(seconds), 1000 * max(seconds)
        print(f"{label:<40} median {median:7.1f} ms   worst {worst:7.1f} ms")


if __name__ == "__main__":
    main()
