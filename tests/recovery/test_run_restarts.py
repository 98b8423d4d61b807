"""`ranklink run --restarts`."""

import re
import subprocess
import sys

import pytest

from tests.tools.patience import JOB_PATIENCE

# The argument lists the steps in which a rank dies.
COUNTING = """
import os, sys, numpy as np, ranklink
deaths = {int(step): int(step) % 3 for step in sys.argv[1:]}
state = np.zeros(2, np.int64)
with ranklink.init() as group:
    while state[0] < 6:
        try:
            if group.lost:
                group.all_reduce(state, "max")
                deaths = {step: rank for step, rank in deaths.items() if step > state[0]}
            while state[0] < 6:
                if deaths.get(state[0]) == group.rank:
                    os.kill(os.getpid(), 9)
                group.all_reduce(part := np.array([1, group.rank]))
                assert group.agree(True)
                state += [1, part[1]]
        except ranklink.PeerLost:
            group = group.recover()
print(state)
"""
FINISHING_WITHOUT = """
import os, time, ranklink
with ranklink.init() as group:
    if group.rank == 1:
        os._exit(3)
    group.shrink()
    while not os.path.exists("replaced"):
        time.sleep(0.01)
"""


@pytest.fixture
def run(daemon, scratch):
    def run(size, restarts, program, *arguments):
        flags = [f"--run-dir={daemon.run_dir}", f"-n{size}", f"--restarts={restarts}"]
        command = ["ranklink", "run", *flags, "--", sys.executable, "-c", program, *arguments]
        return subprocess.run(
            command, cwd=scratch, capture_output=True, text=True, timeout=JOB_PATIENCE
        )

    return run


def replaced(result):
    return re.findall(r"pid \d+ replaces rank (\d); restarts left: (\d)", result.stderr)


def test_each_rank_that_fails_is_replaced(run):
    result = run(3, 2, COUNTING, "1", "3")
    assert (result.returncode, replaced(result)) == (0, [("1", "1"), ("0", "0")]), result.stderr
    assert sorted(result.stdout.splitlines()) == [f"[{rank}] [ 6 18]" for rank in range(3)]


def test_the_job_is_stopped_once_the_restarts_are_used_up(run):
    result = run(3, 1, COUNTING, "1", "3")
    assert (result.returncode, replaced(result)) == (137, [("1", "0")]), result.stderr
    assert "stopping ranks 1, 2" in result.stderr


def test_a_replacement_does_not_wait_for_a_job_that_has_ended(run):
    mark = "import os\nif os.environ['RANKLINK_REPLACE']: open('replaced', 'w').close()"
    result = run(2, 1, mark + FINISHING_WITHOUT)
    assert (result.returncode, replaced(result)) == (1, [("1", "0")]), result.stderr
    assert "rank 1 needs no replacement" in result.stderr


def test_a_negative_count_is_refused(run):
    result = run(2, -1, "")
    assert (result.returncode, "--restarts is -1; expected" in result.stderr) == (2, True)
