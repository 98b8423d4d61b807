"""`top` and `trace` on real jobs. tests/daemon/core/timelines has the made-up cases."""

import json
import os
import pty
import select
import signal
import subprocess
import sys

import grpc
import numpy as np
import pytest

from ranklink.v1.node_pb2_grpc import NodeServiceStub
from ranklink.v1.timeline_pb2 import MeasureJobRequest, TraceJobRequest
from tests.tools.daemons import cli
from tests.tools.patience import PATIENCE
from tests.tools.probes import Probes
from tests.tools.steps import named, stepping, take_steps


@pytest.mark.alone
def test_top_names_the_straggler_of_a_shrunk_job_and_not_those_it_delays(launch, nodes, flags):
    """Rank 2 comes late to the whole group too, since it waits for rank 3 in their subgroup."""

    def rank(group):
        group = group.shrink()
        pair = group.new_group([group.rank & 2, group.rank | 1])
        take_steps(group, flags, late=group.rank == 3, before=pair.barrier)

    with stepping(launch.start(rank, 4, on=nodes), flags, range(4)) as job:
        sample = nodes[0].report("top", job.name, "--seconds=1.5")
    assert (named(sample), sample["slow_links"]) == ([3], []), sample
    assert 3 < sample["stragglers"][0]["late_ms"] < 8
    first, *_, last = sample["ranks"]
    assert first["node"] != last["node"] == sample["stragglers"][0]["node"]
    assert first["wait_share"] > last["wait_share"] + 0.04
    assert 20 < last["operations_per_second"] < 40


@pytest.mark.alone
def test_top_names_nobody_in_an_even_job_on_crowded_cores(launch, nodes, flags):
    def rank(group):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        take_steps(group, flags, nbytes=1 << 20, before=lambda: sum(range(1_000_000)))

    with stepping(launch.start(rank, 4, on=nodes), flags, range(4)) as job:
        sample = nodes[1].report("top", job.name, "--seconds=1.5")
    assert (named(sample), sample["slow_links"]) == ([], []), sample
    assert all(rank["late_ms"] is not None for rank in sample["ranks"])


def test_the_views_the_metrics_and_the_refusals(launch, make_daemon, flags, scratch):
    probes, output = Probes(), scratch / "trace.json"
    daemon = make_daemon(*probes.flags).start()

    def refused(*command):
        done = cli(*command, "--run-dir", daemon.run_dir)
        assert done.returncode == 2, done.stderr
        return done.stderr

    job = launch.start(lambda g: take_steps(g, flags, late=g.rank), on=[daemon], job="[bold]a")
    with stepping(job, flags, range(2)):
        assert "may see" in refused("trace", "other", "--output", output)
        assert not output.exists()
        assert "--output" in refused("trace", job.name, "--output", scratch)
        assert "at most 600" in refused("top", job.name, "--seconds=601")
        with daemon.grpc() as channel:
            stub = NodeServiceStub(channel)
            for call, kind in (
                (stub.MeasureJob, MeasureJobRequest),
                (stub.TraceJob, TraceJobRequest),
            ):
                with pytest.raises(grpc.RpcError, match="there is none"):
                    call(kind(job=job.name, seconds=0.1))
        command = ["top", job.name, "--seconds=0.1", "--run-dir", daemon.run_dir]
        assert "too few collectives" in cli(*command).stdout
        assert b"job '[bold]a': 2 ranks" in on_a_terminal(command, until=b"LATE MS")
        sample = daemon.report("top", job.name, "--seconds=0.6")
        assert probes.value("stragglers") == len(sample["stragglers"])
        assert probes.value("wait_seconds_total") > 0
    assert "has ended" in refused("top", job.name)


def on_a_terminal(command, until):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "24"}
    program = [sys.executable, "-m", "ranklink", *command]
    process, shown = subprocess.Popen(program, stdout=theirs, env=environment), b""
    try:
        while until not in shown:
            assert select.select([ours], [], [], PATIENCE)[0], shown
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    return shown


def test_collectives_count_the_bytes_that_they_give_and_take(launch, daemon, flags):
    def rank(group):
        group.all_reduce(np.zeros(1, np.uint8))
        group.broadcast(np.zeros(10, np.uint8), 0)
        with group.capture() as plan:
            group.all_gather(np.zeros(200, np.uint8), np.zeros(100, np.uint8))
        plan.run()
        flags.set(f"stepping-{group.rank}")
        flags.wait("stop")

    with stepping(launch.start(rank, on=[daemon]), flags, range(2)) as job:
        counted = [rank["activity"] for rank in daemon.report("why", job.name)["ranks"]]
    assert [(it["bytes_out"], it["bytes_in"]) for it in counted] == [(111, 201), (101, 211)]


def test_a_trace_counts_the_operations_that_came_too_fast(launch, make_daemon, flags, scratch):
    daemon = make_daemon().start()
    daemon_pid = daemon.process.pid

    def rank(group):
        def burst():
            os.kill(daemon_pid, signal.SIGSTOP)
            try:
                for _ in range(5000):
                    group.barrier()
            finally:
                os.kill(daemon_pid, signal.SIGCONT)

        group.barrier()
        take_steps(group, flags, before=burst)

    output = scratch / "trace.json"
    job = launch.start(rank, 1, on=[daemon])
    with stepping(job, flags, [0]):
        summary = daemon.report("trace", job.name, "--seconds=0.3", "--output", output)
    events = json.loads(output.read_text())["traceEvents"]
    numbers = [event["args"]["number"] for event in events if event["ph"] == "X"]
    assert numbers == sorted(set(numbers))
    assert len(numbers) == summary["spans"]
    assert summary["missed"] >= max(numbers[-1] - numbers[0] + 1 - len(numbers), 1)
