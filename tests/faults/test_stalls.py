"""Real jobs that hang or fail, and what the daemons say unasked."""

import json
import os
import time

import numpy as np
import pytest

import ranklink
from tests.tools.daemons import eventually, watching
from tests.tools.inside import die, freeze, raises, thaw
from tests.tools.patience import SLOWNESS
from tests.tools.probes import Probes
from tests.tools.ranks import each
from tests.tools.stalls import next_kind, next_stall, run_then_deadlock

AFTER = 0.5 * SLOWNESS
FLAG = f"--stall-after={AFTER}"


def test_a_frozen_rank_and_then_a_deadlock_are_reported(start_nodes, launch, flags):
    nodes = start_nodes(2, FLAG)
    job = launch.start(lambda group: run_then_deadlock(group, flags), 4, on=nodes)
    job.wait_for(flags, *each("running", range(4)))
    with watching(nodes[1], "--json") as reader:
        freeze(job.ranks[3].pid)
        event = next_stall(reader, (3, "frozen"))
        assert (event["job"], event["culprits"][0]["pid"]) == (job.name, job.ranks[3].pid)
        thaw(job.ranks[3].pid)
        assert next_kind(reader) == "resumed"
        flags.set("deadlock")
        next_stall(reader, (1, "deadlock"), (2, "deadlock"))
        flags.set("seen")
        assert next_kind(reader) == "resumed"
    job.results()
    assert "job stalled" not in nodes[1].log()


@pytest.mark.alone
def test_long_transfers_and_computing_are_not_reported(start_nodes, launch):
    def rank(group):
        data, go = np.zeros(64 << 20, np.uint8), np.ones(1, np.uint8)
        group.barrier()
        time.sleep(2 * AFTER)
        deadline = time.monotonic() + 3 * AFTER
        # Rank 1 waits in the barrier all this time.
        while go[0] and group.rank != 1:
            if group.rank == 0:
                go[0] = time.monotonic() < deadline
            for buffer in (data, go):
                (group.recv if group.rank else group.send)(buffer, 2 - group.rank)
        group.barrier()

    nodes = start_nodes(2, FLAG)
    launch(rank, 3, on=nodes)
    assert "job stalled" not in nodes[0].log()
    assert "job failed" not in nodes[0].log()


@pytest.mark.parametrize("way", ["shrink", "recover"])
def test_a_group_made_by_recovery_is_watched(way, make_daemon, launch, flags):
    def rank(group):
        if not os.environ.get("RANKLINK_REPLACE"):
            if group.rank == 0:
                die()
            with raises(ranklink.PeerLost):
                group.recv(bytearray(1), 0)
            flags.set("lost")
            group = getattr(group, way)()
        group.barrier()
        flags.set(f"ready-{os.environ['RANK']}")
        flags.wait("seen" if os.environ["RANK"] == "2" else "watching")
        group.all_reduce(np.ones(4))
        group.close()

    probes = Probes()
    daemon = make_daemon(FLAG, *probes.flags).start()
    jobs = [launch.start(rank, 3, on=[daemon])]
    if way == "recover":
        jobs[0].wait_for(flags, "lost")
        options = {"ranks": [0], "on": [daemon], "job": jobs[0].name, "RANKLINK_REPLACE": 1}
        jobs.append(launch.start(rank, 3, **options))
    flags.wait(*each("ready", (1, 2)))
    eventually(lambda: not daemon.status()["jobs"][0]["stalled"])
    with watching(daemon, "--json") as reader:
        flags.set("watching")
        next_stall(reader, (2, "not_calling"))
        eventually(lambda: probes.value("stalled_jobs", cause="not_calling") == 1)
        assert daemon.status()["jobs"][0]["stalled"]
        flags.set("seen")
        assert next_kind(reader) == "resumed"
    eventually(lambda: probes.value("stalled_jobs", cause="not_calling") == 0)
    for job in jobs:
        job.results()


def test_a_failed_job_leaves_one_record(make_daemon, launch):
    def rank(group):
        if group.rank == 1:
            group.send(b"abc", 0, tag=77)
            die()
        group.recv(bytearray(3), 1, tag=77)
        with raises(ranklink.PeerLost):
            group.recv(bytearray(1), 1)

    daemon = make_daemon("--log-format=json").start(wait=False)
    eventually(lambda: '"ready"' in daemon.log())
    job = launch.start(rank, on=[daemon], SLURM_JOB_ID=4711, LOGNAME="ada")
    job.results()
    eventually(lambda: "job failed" in daemon.log())
    daemon.stop()
    records = map(json.loads, daemon.log().splitlines())
    (record,) = [each for each in records if each["event"] == "job failed"]
    assert record["job"] == job.name
    assert record["labels"].items() >= {"slurm_job_id": "4711", "user": "ada"}.items()
    (culprit,) = record["culprits"]
    assert (culprit["rank"], culprit["cause"], culprit["pid"]) == (1, "died", job.ranks[1].pid)
    assert "its last operation was send with rank 0" in culprit["detail"]
