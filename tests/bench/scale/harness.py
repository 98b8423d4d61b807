"""Daemons on loopback, and ranks forked from a parent that has done the imports."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ranklink.cli.keygen import write_key
from tests.tools.daemons import Daemon, free_port

PATIENCE = 100


@contextmanager
def daemons(count, *flags, first_flags=(), python=sys.executable):
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rl", dir="/tmp")))
        write_key(directory / "key")
        port, started = free_port(), []
        for n in range(count):
            settings = f"--key-file={directory / 'key'}", f"--node-name=node{n}", *flags
            settings += first_flags if n == 0 else ()
            daemon = Daemon(directory / f"node{n}", *settings, listen=[f"127.0.0.{n + 2}:{port}"])
            daemon.command[0] = python
            started.append(daemon.start(wait=False))
            stack.callback(daemon.stop)
        yield [daemon.wait_ready() for daemon in started]


def placed(nodes, rank, size):
    """The arguments of `init` that spread a job's ranks evenly, in order."""
    return {
        "rank": rank,
        "world_size": size,
        "job": "scale",
        "root": nodes[0].address,
        "run_dir": nodes[rank * len(nodes) // size].run_dir,
    }


class Team:
    """Runs the generator `work(rank)` in each of `size` processes, from one `yield` to the next.

    All start a step together, and those that finish it sleep until the next. The parent must not
    have used gRPC, which does not survive a fork.
    """

    def __init__(self, work, size):
        context = multiprocessing.get_context("fork")
        self._gate = os.eventfd(0, os.EFD_SEMAPHORE), os.eventfd(0, os.EFD_SEMAPHORE)
        self._steps = 0
        self._killed = set()
        self.processes, self._reports = [], []
        # Or a child's first full collection copies the whole of the parent's heap.
        gc.freeze()
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            self.processes.append(context.Process(target=self._run, args=(work, rank, theirs)))
            self.processes[-1].start()
            self._reports.append(ours)
            theirs.close()
        self._collect()

    def _run(self, work, rank, report):
        report.send(None)
        os.eventfd_read(self._gate[0])
        for number, value in enumerate(work(rank), 1):
            report.send((time.monotonic(), value))
            os.eventfd_read(self._gate[number % 2])

    def _collect(self):
        reports = []
        for process, report in zip(self.processes, self._reports, strict=True):
            assert report.poll(PATIENCE), "a rank is stuck"
            try:
                reports.append(report.recv())
            except EOFError:
                assert process in self._killed, "a rank has failed"
        return reports

    def release(self):
        os.eventfd_write(self._gate[self._steps % 2], len(self.processes))
        self._steps += 1

    def step(self):
        """Returns the seconds until the last had finished, and what each yielded."""
        started = time.monotonic()
        self.release()
        ends, values = zip(*self._collect(), strict=True)
        return max(ends) - started, values

    def kill(self, rank):
        self._killed.add(self.processes[rank])
        self.processes[rank].kill()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.release()
        for process in self.processes:
            process.join(0 if kind else PATIENCE)
            process.kill()
            process.join()
        for gate in self._gate:
            os.close(gate)
        assert kind or not any(each.exitcode for each in {*self.processes} - self._killed)


def cpu_seconds(pid):
    """Of all its threads, from the process's own CPU clock."""
    return time.clock_gettime(~pid << 3 | 2)
