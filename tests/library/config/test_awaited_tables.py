"""Rank tables that are still being written, and HCCL's timeouts."""

import json
import math
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import ranklink
from tests.tools.inside import raises
from tests.tools.patience import JOB_PATIENCE

DEVICES = [{"device_id": str(rank), "rank_id": str(rank)} for rank in range(2)]
COMPLETED = json.dumps(
    {
        "status": "completed",
        "version": "1.0",
        "server_count": "1",
        "server_list": [{"server_id": "127.0.0.1", "device": DEVICES}],
    }
)
OTHER_FORMATS = {
    "1.1": {
        "status": "completed",
        "version": "1.1",
        "node_list": [{"node_addr": "127.0.0.1", "ranks": [DEVICES[0], {"rank_id": "1"}]}],
    },
    "clusterd": {
        "status": "complete",
        "server_list": [{"server_id": "127.0.0.1", "device": [each]} for each in DEVICES],
    },
}


@pytest.fixture
def table(scratch):
    (scratch / "table").write_text('{"status": "initializing"}')
    return scratch / "table"


def rewrite_clumsily(table):
    table.unlink()
    for text in ("", COMPLETED[:40], COMPLETED):
        time.sleep(0.3)
        table.write_text(text)


def after_the_first_read(action):
    """Runs `action` on a thread once this process has the initializing table's answer."""
    reads = []

    def hook(event, arguments):
        if event == "open" and str(arguments[0]) == os.environ["RANK_TABLE_FILE"]:
            reads.append(arguments)
            if len(reads) == 2:
                threading.Thread(target=action).start()

    sys.addaudithook(hook)


def test_init_outlasts_a_clumsy_writer(launch, table, flags):
    def rank():
        after_the_first_read(lambda: flags.set(os.environ["RANK"]))
        with ranklink.init() as group:
            return group.size

    job = launch.start(rank, RANK_TABLE_FILE=table, WORLD_SIZE="")
    job.wait_for(flags, "0", "1")
    rewrite_clumsily(table)
    assert job.results() == [2, 2]


def test_the_wait_ends_at_the_deadline_on_ctrl_c_and_on_a_wrong_table(launch, table):
    def late():
        with raises(ranklink.Timeout, "is still initializing"):
            ranklink.init()

    def interrupted():
        after_the_first_read(lambda: os.kill(os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            ranklink.init()

    def misled():
        after_the_first_read(lambda: table.write_text(COMPLETED.replace('"1"}', '"3abc"}')))
        with raises(ranklink.InvalidArgument, "3abc"):
            ranklink.init(timeout=math.inf)

    launch(late, ranks=[0], RANK_TABLE_FILE=table, RANKLINK_TIMEOUT="", HCCL_CONNECT_TIMEOUT=1)
    launch(interrupted, ranks=[0], RANK_TABLE_FILE=table)
    launch(misled, ranks=[0], RANK_TABLE_FILE=table)


def test_run_waits_for_its_table(daemon, table):
    flags = [f"--run-dir={daemon.run_dir}", f"--rank-table={table}"]
    command = [sys.executable, "-m", "ranklink", "run", *flags, "--", "printenv", "WORLD_SIZE"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        assert "waiting for" in run.stderr.readline()
        rewrite_clumsily(table)
        output, _ = run.communicate(timeout=JOB_PATIENCE)
    assert (run.returncode, sorted(output.splitlines())) == (0, ["[0] 2", "[1] 2"])


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_init_and_run_wait_for_a_table_of_any_format(launch, daemon, table, flags, name):
    def rank():
        after_the_first_read(lambda: flags.set(os.environ["RANK"]))
        with ranklink.init(rank_table=table) as group:
            group.all_reduce(total := np.ones(1))
            return total[0]

    options = [f"--run-dir={daemon.run_dir}", f"--rank-table={table}"]
    command = [sys.executable, "-m", "ranklink", "run", *options, "--", "printenv", "WORLD_SIZE"]
    job = launch.start(rank, RANK_TABLE_FILE=table, WORLD_SIZE="")
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        assert "waiting for" in run.stderr.readline()
        job.wait_for(flags, "0", "1")
        table.write_text(json.dumps(OTHER_FORMATS[name]))
        output, _ = run.communicate(timeout=JOB_PATIENCE)
    assert (run.returncode, sorted(output.splitlines())) == (0, ["[0] 2", "[1] 2"])
    assert job.results() == [2, 2]


def test_hccl_exec_timeout_bounds_transfers_unless_it_is_zero(launch):
    def rank(group):
        if group.rank == 0:
            with raises(ranklink.Timeout, "rank 1"):
                group.recv(np.zeros(1), 1)
            group.barrier(timeout=JOB_PATIENCE)
        else:
            group.barrier()

    options = {"job": f"exec-{os.getpid()}", "RANKLINK_TIMEOUT": ""}
    bounded = launch.start(rank, ranks=[0], HCCL_EXEC_TIMEOUT=1.5, **options)
    endless = launch.start(rank, ranks=[1], HCCL_EXEC_TIMEOUT=0, **options)
    assert bounded.results() == endless.results() == [None]
