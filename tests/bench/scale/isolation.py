"""How another job and the probes fare while one job floods two daemons.

python -m tests.bench.scale.isolation [FLOOD ...]
"""

import sys
import time
from contextlib import nullcontext
from functools import partial
from itertools import count

import grpc

from ranklink.cli.output import print_table
from ranklink.v1.channel_pb2 import MemoryUpdate
from tests.bench.scale import harness
from tests.bench.scale.harness import Team, daemons
from tests.tools import floods
from tests.tools.daemons import peak_mebibytes
from tests.tools.probes import Probes, check

PAUSE = 0.02


def whole(flood):
    return lambda nodes, probes: nullcontext(partial(flood, nodes))


# Each is a context that prepares a flood, and gives the part of it that is timed.
FLOODS = {
    "none": lambda nodes, probes: nullcontext(partial(time.sleep, 3)),
    "strays": lambda nodes, probes: nullcontext(partial(floods.strays, probes)),
    "rank_ends": lambda nodes, probes: floods.rank_with_channels(nodes),
} | {
    flood.__name__: whole(flood)
    for flood in (
        floods.empty_regions,
        floods.regions_past_the_limit,
        floods.many_channels,
        floods.waiting_joins,
        floods.event_streams,
        floods.attach_packets,
        floods.largest_job,
        floods.largest_memory,
        floods.long_names,
        floods.largest_request,
        floods.oversized_calls,
        floods.pending_calls,
    )
}


def watch(ask, over):
    times = []
    while not over.exists():
        started = time.monotonic()
        ask()
        times.append(time.monotonic() - started)
        time.sleep(PAUSE)
    return sorted(times)


def bystander(nodes, probes, over):
    """Its call crosses the link and comes back."""
    with floods.job(nodes, attached=True) as (a, b), nodes[0].grpc() as channel:
        (made,), numbers, dropped = floods.connect(a, b), count(), []

        def update():
            region = {"name": "r", "token": next(numbers)}
            floods.update(a, MemoryUpdate(channel_id=made, add=[region]))
            b.next("memory_changed")

        def healthz():
            assert probes.get("/healthz") == (200, "ok\n"), nodes[0].log()

        def health_port():
            with probes.grpc() as fresh:
                try:
                    assert check(fresh, timeout=floods.PATIENCE) == "SERVING"
                except grpc.RpcError as error:
                    if error.code() != grpc.StatusCode.UNAVAILABLE:
                        raise
                    dropped.append(error)

        def health():
            assert check(channel, timeout=floods.PATIENCE) == "SERVING"

        asks = healthz, health_port, health, update
        yield floods.together(*asks)
        yield floods.together(*(partial(watch, ask, over) for ask in asks)), len(dropped)


def flooder(prepared, over):
    with prepared as flood:
        yield
        try:
            flood()
        finally:
            over.touch()
        yield


def measure(name):
    probes = Probes()
    with daemons(2, first_flags=probes.flags) as nodes:
        over = nodes[0].run_dir.with_name("over")
        roles = bystander(nodes, probes, over), flooder(FLOODS[name](nodes, probes), over)
        with Team(roles.__getitem__, 2) as team:
            team.step()
            seconds, ((times, dropped), _) = team.step()
        peak = max(peak_mebibytes(node.process.pid) for node in nodes)
        cuts = sum(node.log().count("link down") for node in nodes)
    waits = [f"{1000 * each[len(each) // 2]:.0f} / {1000 * each[-1]:.0f}" for each in times]
    return [name, f"{seconds:.1f}", *waits, f"{peak:.0f}", cuts, dropped]


def main():
    harness.PATIENCE = floods.PATIENCE
    names = sys.argv[1:] or FLOODS
    if unknown := set(names) - FLOODS.keys():
        sys.exit(f"{', '.join(unknown)}: expected one of {', '.join(FLOODS)}")
    waits = "/healthz ms: median / worst", "--health", "health on api.sock", "another job's update"
    heads = "flood", "s", *waits, "peak MiB", "links cut", "probes dropped"
    print_table(heads, list(map(measure, names)))


if __name__ == "__main__":
    main()
