"""What a large version 2.0 rank table costs a daemon, and how its probes answer meanwhile.

python -m tests.bench.big_table [--ranks N...] [--indent N]
"""

import argparse
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from ranklink._config import table_files
from ranklink.v1.topology_pb2 import DescribeTableRequest, PlanLinksRequest
from ranklink.v1.topology_pb2_grpc import TopologyServiceStub
from tests.tools import clusters
from tests.tools.daemons import Daemon
from tests.tools.probes import Probes

PATIENCE = 120


def resident(daemon):
    """With its parser's."""
    total = 0
    for process in (daemon, *daemon.children()):
        with suppress(psutil.NoSuchProcess):
            # Until it has started its program, a child shares the daemon's memory.
            if process is daemon or "ranklinkd.topology" in process.cmdline():
                total += process.memory_info().rss
    return total / 2**20


def timed(call, *arguments, **options):
    started = time.monotonic()
    return call(*arguments, **options), time.monotonic() - started


def measure(size, indent):
    def describe():
        """From the file, as a rank does."""
        files["rank_table"] = table_files.read("bench", "table", path)
        return stub.DescribeTable(DescribeTableRequest(**files), PATIENCE)

    files = {"topology": json.dumps(clusters.topology()).encode()}
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rl", dir="/tmp")))
        path = directory / "table.json"
        path.write_text(json.dumps(clusters.cluster(size), indent=indent))
        probes = Probes()
        daemon = Daemon(directory / "node", *probes.flags, prefix=["env"]).start()
        stack.callback(daemon.stop)
        process = psutil.Process(daemon.process.pid)
        stub = TopologyServiceStub(stack.enter_context(daemon.grpc()))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        cpu, peak, waits = -sum(process.cpu_times()[:4]), 0, []
        load = pool.submit(timed, describe)
        while not waits or not load.done():
            (status, _), wait = timed(probes.get, "/healthz")
            assert status == 200
            waits.append(wait)
            peak = max(peak, resident(process))
            time.sleep(0.03)
        cpu += sum(process.cpu_times()[:4])
        table, seconds = load.result()
        assert table.world_size == size
        request = PlanLinksRequest(**files, rank=0, peer=8, engine="ccu")
        plan, planning = timed(stub.PlanLinks, request, PATIENCE)
        assert plan.rule == "widest_die"
        waits.sort()
        print(
            f"{size:7,} ranks {path.stat().st_size / 2**20:4.0f} MiB   "
            f"load {seconds:4.1f} s, daemon's CPU {cpu:4.1f} s   "
            f"peak {peak:4.0f} MiB, then {resident(process):3.0f}   "
            f"probe median {waits[len(waits) // 2] * 1e3:.0f} ms, worst {waits[-1] * 1e3:.0f}   "
            f"plan {planning:.1f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[4096, 16384, 65536], metavar="N")
    parser.add_argument("--indent", type=int, help="indent the JSON by this much")
    arguments = parser.parse_args()
    if not all(16 <= size <= 65536 for size in arguments.ranks):
        parser.error(f"--ranks is {arguments.ranks}; expected 16 to 65536")
    for size in arguments.ranks:
        measure(size, arguments.indent)


if __name__ == "__main__":
    main()
