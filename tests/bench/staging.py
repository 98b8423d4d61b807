"""The staged path on the simulated accelerator, against host buffers. It needs root.

python -m tests.bench.staging [MEGABITS of the wire]
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from tests.devices import accelerator
from tests.devices.ranks import DeviceLauncher
from tests.tools.daemons import Daemon
from tests.tools.network import Network

LARGE = 256 << 20
TRIALS = 5
ROUND_TRIPS = 2000


def large(group):
    """Seconds for each call and device. The copy engines are as fast as the wire has just been."""
    host = torch.randint(256, (LARGE,), dtype=torch.uint8, generator=torch.manual_seed(0))
    buffers = {"cpu": host.clone(), "sim": host.to("sim")}
    regions = [group.register(tensor, name) for name, tensor in buffers.items()]
    channel = group.create_channel(1 - group.rank, "c", memory=regions)
    calls = {
        "send": lambda name: (channel.send, channel.recv)[group.rank](buffers[name]),
        "put": lambda name: group.rank or channel.put(buffers[name], channel.remote(name)),
        "all_reduce": lambda name: group.all_reduce(buffers[name], "max"),
    }
    seconds = {}
    for call, run in calls.items():
        for name in buffers:
            trials = []
            for _ in range(TRIALS):
                group.barrier()
                started = time.perf_counter()
                run(name)
                group.barrier()
                trials.append(time.perf_counter() - started)
            seconds[call, name] = statistics.median(trials)
            accelerator.throttle(LARGE / seconds["send", "cpu"])
    assert torch.equal(buffers["sim"].cpu(), host)
    return seconds


def small(group):
    """Half a round trip of 8 bytes, in seconds."""
    channel, seconds = group.create_channel(1 - group.rank, "c"), {}
    first, second = (channel.send, channel.recv)[:: 1 - 2 * group.rank]
    for name in ("cpu", "sim"):
        tensor, trials = torch.zeros(8, dtype=torch.uint8, device=name), []
        for _ in range(ROUND_TRIPS):
            started = time.perf_counter()
            first(tensor)
            second(tensor)
            trials.append((time.perf_counter() - started) / 2)
        seconds["send", name] = statistics.median(trials)
    return seconds


def report(wire, size, seconds, unit, scale):
    for call in dict.fromkeys(call for call, _ in seconds):
        host, device = seconds[call, "cpu"] * scale, seconds[call, "sim"] * scale
        times = f"{host:.1f} {unit} | {device:.1f} {unit} | {device / host:.2f}"
        print(f"| {wire} | {call} of {size} | {times} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabits", type=int, nargs="?", default=10_000)
    megabits = parser.parse_args().megabits
    print("| Wire | Call | Host buffers | Device buffers | Ratio |")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        host = stack.enter_context(closing(Network())).add_host()
        daemon = Daemon(directory / "node", prefix=host.prefix).start()
        stack.callback(daemon.stop)
        launch = stack.enter_context(closing(DeviceLauncher(directory, lambda: [daemon], {})))
        for wire in ("shm", "tcp"):
            report(wire, "8 B", launch(small, RANKLINK_TRANSPORT=wire)[0], "µs", 1e6)
            report(wire, "256 MiB", launch(large, RANKLINK_TRANSPORT=wire)[0], "ms", 1e3)
        shape = f"tc qdisc add dev lo root tbf rate {megabits}mbit burst 1mb latency 50ms"
        subprocess.run([*host.prefix, *shape.split()], check=True)
        seconds = launch(large, RANKLINK_TRANSPORT="tcp")[0]
        report(f"tcp at {megabits} Mb/s", "256 MiB", seconds, "ms", 1e3)


if __name__ == "__main__":
    main()
