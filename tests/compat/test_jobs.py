"""Ranks and daemons of the release, beside today's."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.compat.release import PYTHONS
from tests.tools.daemons import eventually, free_port
from tests.tools.patience import JOB_PATIENCE
from tests.tools.wheels import run

# Old meets new on one node and across two, with each as the lower rank.
MIXED = ("old", "new", "new", "old")


class Job:
    """Four ranks of rank.py, two on each of two nodes."""

    def __init__(self, directory, releases, nodes):
        self.ranks, self._logs = [], [directory / f"rank{rank}.log" for rank in range(4)]
        for rank, (release, path) in enumerate(zip(releases, self._logs, strict=True)):
            variables = {
                "RANK": str(rank),
                "WORLD_SIZE": "4",
                "RANKLINK_RUN_DIR": str(nodes[rank // 2].run_dir),
                "RANKLINK_ROOT": nodes[0].address,
                "RANKLINK_TIMEOUT": str(JOB_PATIENCE / 2),
                "OPENBLAS_NUM_THREADS": "1",
            }
            command = [PYTHONS[release], "-P", Path(__file__).with_name("rank.py")]
            with path.open("w") as log:
                streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
                self.ranks.append(subprocess.Popen(command, env=os.environ | variables, **streams))

    def _lines(self):
        return [log.read_text().splitlines() for log in self._logs]

    def wait_for_rounds(self, count):
        def rounds():
            assert all(rank.poll() is None for rank in self.ranks), self._describe()
            return min(map(len, self._lines()))

        goal = rounds() + count
        eventually(lambda: rounds() >= goal, JOB_PATIENCE)

    def finish(self):
        for rank in self.ranks:
            rank.stdin.close()
        return self.last_words()

    def last_words(self):
        statuses = {rank.wait(JOB_PATIENCE) for rank in self.ranks}
        assert statuses <= {0, -signal.SIGKILL}, self._describe()
        return [lines[-1] for lines in self._lines()]

    def _describe(self):
        return "\n---\n".join("\n".join(lines[-20:]) for lines in self._lines())

    def close(self):
        for rank in self.ranks:
            with rank:
                rank.kill()


@pytest.fixture
def start(make_daemon, key_file, scratch):
    jobs = []

    def start(ranks, daemons):
        port, key = free_port(), f"--key-file={key_file}"
        nodes = [make_daemon(key, listen=[f"127.0.0.{host}:{port}"]) for host in (2, 3)]
        for node, release in zip(nodes, daemons, strict=True):
            node.command[0] = PYTHONS[release]
            node.start(wait=False)
        jobs.append(Job(scratch, ranks, nodes))
        return jobs[-1], nodes

    yield start
    for job in jobs:
        job.close()


@pytest.mark.parametrize(
    ("ranks", "daemons"),
    [
        (["old"] * 4, ["new", "new"]),
        (["new"] * 4, ["old", "old"]),
        (MIXED, ["new", "old"]),
        pytest.param(MIXED, ["old", "new"], marks=pytest.mark.soak),
    ],
    ids="-".join,
)
def test_a_job_runs_to_its_end(start, ranks, daemons):
    job, _ = start(ranks, daemons)
    job.wait_for_rounds(2)
    assert job.finish() == ["shm tcp"] * 4


@pytest.mark.parametrize("victim", [0, 1], ids=MIXED[:2])
def test_both_releases_name_a_rank_that_dies(start, victim):
    job, _ = start(MIXED, ["old", "new"])
    job.wait_for_rounds(1)
    job.ranks[victim].kill()
    words = job.last_words()
    del words[victim]
    assert words == [f"died {victim}"] * 3


def test_daemons_are_upgraded_and_rolled_back_under_a_running_job(start):
    job, nodes = start(MIXED, ["old", "old"])
    job.wait_for_rounds(1)
    for release in ("new", "old"):
        for node in nodes:
            node.stop()
            node.command[0] = PYTHONS[release]
            node.start()
            # The first of them may have begun before the restart.
            job.wait_for_rounds(2)
    assert job.finish() == ["shm tcp"] * 4


@pytest.mark.parametrize("commands", PYTHONS)
def test_commands_of_one_release_report_on_a_daemon_of_the_other(start, commands):
    (other,) = PYTHONS.keys() - {commands}
    job, (node, _) = start([other] * 4, [other] * 2)
    job.wait_for_rounds(1)
    command = [PYTHONS[commands], "-m", "ranklink", "--run-dir", node.run_dir]
    assert "default" in run(*command, "status")
    assert "kept" in run(*command, "channels")
    assert "healthy" in run(*command, "health")
    assert job.finish() == ["shm tcp"] * 4
