"""Real daemons for tests."""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import psutil

from ranklink.v1.node_pb2 import GetStatusRequest
from ranklink.v1.node_pb2_grpc import NodeServiceStub
from tests.tools.forks import Forked
from tests.tools.patience import JOB_PATIENCE, PATIENCE, TICK
from tests.tools.raw_rank import RawRank

_DAEMON = [sys.executable, "-m", "ranklinkd"]


def eventually(condition, patience=PATIENCE):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(2 * TICK)
    return value


def peak_mebibytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def free_port():
    """One that is free on every loopback address, and below those that the kernel hands out."""
    # Each pytest worker draws from its own share, since a port stays free until it is used.
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(16700 + worker, 19700, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    for _ in range(100):
        port = secrets.choice(ports)
        with socket.socket() as probe:
            try:
                probe.bind(("0.0.0.0", port))
            except OSError:
                continue
        return port
    raise AssertionError("no free port")


@contextmanager
def _forked_cli(arguments, **options):
    process = Forked(["ranklink", *arguments], ["ranklink.cli.main"], **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def cli(*arguments, env=None, prefix=(), cwd=None):
    """It is forked, unless it has a prefix: `["env"]` gives it a new interpreter."""
    options = {"env": os.environ | (env or {}), "cwd": cwd}
    if prefix:
        command = [*prefix, sys.executable, "-m", "ranklink", *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=JOB_PATIENCE, **options
        )
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        with _forked_cli(arguments, stdout=out, stderr=errors, **options) as process:
            status = process.wait(JOB_PATIENCE)
        out.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(arguments, status, out.read(), errors.read())


@contextmanager
def watching(daemon, *options):
    """Yields `ranklink events`, whose `stdout` and `stderr` can be read."""
    arguments = ["events", "--run-dir", daemon.run_dir, *options]
    with ExitStack() as stack:
        (lines, out), (complaints, errors) = (
            [stack.enter_context(os.fdopen(*end)) for end in zip(os.pipe(), "rw", strict=True)]
            for _ in range(2)
        )
        with out, errors:
            reader = stack.enter_context(_forked_cli(arguments, stdout=out, stderr=errors))
        reader.stdout, reader.stderr = lines, complaints
        assert "watching node" in complaints.readline()
        yield reader


class Daemon:
    def __init__(self, run_dir, *flags, listen=("127.0.0.1:0",), prefix=()):
        self.run_dir = Path(run_dir)
        self.prefix = list(prefix)
        """What runs a command on this daemon's node."""
        self.command = [*_DAEMON, f"--run-dir={run_dir}", *map(str, flags)]
        self.command += [f"--listen={address}" for address in listen]
        self.address = listen[0] if listen else None
        self._log = self.run_dir.with_suffix(".log")
        self.process = None

    def start(self, wait=True):
        self._starts = self.log().count("] ready")
        with self._log.open("ab") as log:
            if self.prefix or self.command[:3] != _DAEMON:
                self.process = subprocess.Popen([*self.prefix, *self.command], stderr=log)
            else:
                self.process = Forked(self.command[2:], ["ranklinkd.main"], stderr=log)
        return self.wait_ready() if wait else self

    def wait_ready(self):
        eventually(
            lambda: self.log().count("] ready") > self._starts or self.process.poll() is not None
        )
        assert self.process.poll() is None, self.log()
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process.poll() is None:
            self.process.send_signal(how)
            self.process.send_signal(signal.SIGCONT)
        status = self.process.wait(PATIENCE)
        assert status in (0, -signal.SIGKILL), self.log()
        assert "Traceback" not in self.log(), self.log()

    def reload(self):
        """Returns whether the new settings were taken."""
        before = self.log()
        self.process.send_signal(signal.SIGHUP)
        logged = eventually(lambda: re.search("reloaded|reload failed", self.log()[len(before) :]))
        return logged[0] == "reloaded"

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def report(self, *command):
        done = cli(*command, "--json", "--run-dir", self.run_dir)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def status(self):
        return self.report("status")

    def channels(self):
        return self.report("channels")["channels"]

    def held(self):
        """Each rank's state and number of channels. Quick enough to poll, unlike the CLI."""
        with RawRank(self.run_dir) as asker:
            asker.attach()
            status = NodeServiceStub(asker.api).GetStatus(
                GetStatusRequest(), metadata=asker.metadata, timeout=PATIENCE
            )
        return {r.rank: (r.state, r.channels) for job in status.jobs for r in job.ranks}

    def ports(self):
        connections = psutil.Process(self.process.pid).net_connections("tcp")
        return sorted(c.laddr.port for c in connections if c.status == psutil.CONN_LISTEN)

    def established(self):
        connections = psutil.Process(self.process.pid).net_connections("tcp")
        return sum(c.status == psutil.CONN_ESTABLISHED for c in connections)

    @contextmanager
    def grpc(self):
        with grpc.insecure_channel(f"unix:{self.run_dir / 'api.sock'}") as channel:
            yield channel


def holdings(pid=None):
    """A process's descriptors, threads and shared mappings."""
    process = psutil.Process(pid)
    maps = Path(f"/proc/{process.pid}/maps").read_text()
    return process.num_fds(), process.num_threads(), maps.count("memfd:ranklink")
