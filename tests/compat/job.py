"""A job whose ranks are of the release or of today."""

import os
import signal
import subprocess
from pathlib import Path

from tests.compat.release import PYTHONS
from tests.tools.daemons import eventually
from tests.tools.patience import JOB_PATIENCE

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
                "RANKLINK_RUN_DIR": str(nodes[rank * len(nodes) // 4].run_dir),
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
