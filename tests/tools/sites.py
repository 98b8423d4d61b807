"""Runs launchers on hosts that are network namespaces."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.tools.paths import ROOT
from tests.tools.patience import JOB_PATIENCE


class Site:
    def __init__(self, hosts, directory):
        self.hosts = hosts
        self.directory = directory
        self._running = []
        for daemon in hosts:
            namespace = Path(f"/proc/{daemon.process.pid}/ns/net").stat().st_ino
            (directory / str(namespace)).symlink_to(daemon.run_dir)

    def rank(self, label):
        return [sys.executable, ROOT / "tests/tools/launched_rank.py", self.directory, label]

    def start(self, *command, on=0, **environment):
        log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        process = subprocess.Popen(
            [*self.hosts[on].prefix, *map(str, command)],
            env=os.environ | {"OMP_NUM_THREADS": "1", "TMPDIR": str(self.directory)} | environment,
            cwd=self.directory,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        self._running.append((process, log))

    def finish(self, *, fails=False):
        """Waits for all that was started, and returns its output."""
        for process, _ in self._running:
            with suppress(subprocess.TimeoutExpired):
                process.wait(JOB_PATIENCE)
        statuses = [process.returncode for process, _ in self._running]
        output = self.close()
        assert all(s is not None and bool(s) == fails for s in statuses), f"{statuses}\n{output}"
        return output

    def close(self):
        output = ""
        while self._running:
            process, log = self._running.pop()
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
                process.wait()
            with log:
                log.seek(0)
                output += log.read()
        return output

    def job(self, label, size, attempt=0):
        """Checks that each rank met its neighbour of the same attempt. Returns the job's name."""
        paths = sorted(self.directory.glob(f"{label}-{attempt}-*.json"))
        reports = [json.loads(path.read_text()) for path in paths]
        assert [(r["size"], r["met"]) for r in reports] == [
            (size, [(rank - 1) % size, attempt]) for rank in range(size)
        ]
        (name,) = {report["job"] for report in reports}
        return name
