"""`top` and `trace` across a shaped link, and between hosts whose clocks differ."""

import json
from collections import defaultdict

from tests.tools.daemons import free_port
from tests.tools.steps import named, stepping, take_steps


def test_a_slow_link_is_named_and_its_ranks_are_not(start_hosts, launch, flags):
    hosts = start_hosts(3)
    hosts[1].host.shape("eth0", 100)
    job = launch.start(lambda group: take_steps(group, flags, nbytes=1 << 20), 3, on=hosts)
    with stepping(job, flags, range(3)):
        sample = hosts[0].report("top", job.name, "--seconds=2")
    assert named(sample) == [], sample
    assert sample["slow_links"][0]["from_node"] == "host1", sample
    assert 5e6 < sample["slow_links"][0]["bytes_per_second"] < 25e6


def test_a_trace_aligns_clocks_that_are_hours_apart(make_daemon, key_file, launch, flags, scratch):
    """The second daemon has a clock of its own, and its rank yet another."""

    def ahead(seconds):
        return ["unshare", "--time", f"--monotonic={seconds}"]

    port, output = free_port(), scratch / "trace.json"
    nodes = [
        make_daemon(f"--key-file={key_file}", listen=[f"127.0.0.{n + 2}:{port}"], prefix=prefix)
        for n, prefix in enumerate(((), ahead(7200)))
    ]
    for node in [node.start(wait=False) for node in nodes]:
        node.wait_ready()
    nodes[1].prefix = ahead(20000)
    job = launch.start(lambda group: take_steps(group, flags), on=nodes)
    with stepping(job, flags, range(2)):
        summary = nodes[0].report("trace", job.name, "--seconds=1", "--output", output)
    assert (summary["missed"], summary["no_data"]) == (0, [])
    by_number = defaultdict(dict)
    for event in json.loads(output.read_text())["traceEvents"]:
        if event["name"] == "all_reduce":
            by_number[event["args"]["number"]][event["pid"]] = event
    pairs = [(ranks[0], ranks[1]) for ranks in by_number.values() if len(ranks) == 2]
    assert len(pairs) >= 3
    # Neither rank can end an all_reduce before the other has begun it.
    for pair in pairs:
        last_start, first_end = max(e["ts"] for e in pair), min(e["ts"] + e["dur"] for e in pair)
        assert last_start <= first_end + 1e3 * summary["clock_error_ms"] + 1
