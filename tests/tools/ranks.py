"""Runs a test's function in real processes, one for each rank."""

import os
import pickle
import secrets
import signal
import subprocess
import sys
import time

import cloudpickle

from tests.tools.forks import Forked
from tests.tools.paths import ROOT
from tests.tools.patience import JOB_PATIENCE, SLOWNESS, TICK

# What most ranks import. A test that needs more passes `preload`.
PRELOAD = (
    "cloudpickle",
    "grpc._channel",
    "grpc.experimental",
    "numpy.random",
    "pytest",
    "ranklink.aio",
    "tests.tools.inside",
    "tests.tools.ranks",
)


class Rank:
    def __init__(self, program, path, environment, prefix=(), preload=(), number=0):
        self._outcome = path.with_suffix(".out")
        self._log = path.with_suffix(".log")
        command = ["tests.tools.rank_main", program, self._outcome]
        with self._log.open("wb") as log:
            options = {"env": os.environ | environment, "cwd": ROOT, "stdout": log, "stderr": log}
            if prefix:
                command = [*prefix, sys.executable, "-m", *command]
                self.process = subprocess.Popen(command, **options)
            else:
                # Neighbours get different layouts, or a mix-up of their addresses could go unseen.
                self.process = Forked(command, [*PRELOAD, *preload], layout=number % 2, **options)
        self.pid = self.process.pid

    def output(self):
        return self._log.read_text()

    def outcome(self):
        """(True, result), or (False, what went wrong)."""
        status = self.process.wait(JOB_PATIENCE)
        if status == -signal.SIGKILL:
            return True, KILLED
        if status != 0 or not self._outcome.exists():
            return False, f"exit status {status}\n{self.output()}"
        return True, pickle.loads(self._outcome.read_bytes())

    def kill(self):
        self.process.kill()
        self.process.wait()


KILLED = "killed"


class Job:
    def __init__(self, name, ranks):
        self.name = name
        self.ranks = ranks

    def results(self, quiet=True, patience=JOB_PATIENCE):
        """Each rank's return value. Fails if any rank raised or, when `quiet`, printed."""
        deadline = time.monotonic() + patience
        while any(rank.process.poll() is None for rank in self.ranks):
            failed = any(r.process.poll() not in (None, 0, -signal.SIGKILL) for r in self.ranks)
            if failed or time.monotonic() > deadline:
                time.sleep(1)
                for rank in self.ranks:
                    rank.kill()
                raise AssertionError(self._describe())
            time.sleep(TICK)
        outcomes = [rank.outcome() for rank in self.ranks]
        assert all(ok for ok, _ in outcomes), self._describe()
        assert not (quiet and any(rank.output() for rank in self.ranks)), self._describe()
        return [result for _, result in outcomes]

    def wait_for(self, flags, *names):
        """Like Flags.wait, but shows why if a rank ends first."""
        while not all(map(flags.is_set, names)):
            if any(rank.process.poll() not in (None, 0, -signal.SIGKILL) for rank in self.ranks):
                self.results()
            time.sleep(TICK)

    def _describe(self):
        return "\n".join(
            f"--- process {number}, status {rank.process.returncode}\n{rank.output()}"
            for number, rank in enumerate(self.ranks)
        )


class Launcher:
    """`function(group)` runs inside `with ranklink.init()`; `function()` is left to join itself."""

    def __init__(self, directory, daemons, environment):
        self._directory = directory
        self._daemons = daemons
        self._environment = environment
        self._started = []

    def start(
        self,
        function,
        size=2,
        *,
        ranks=None,
        on=None,
        job=None,
        prefix=(),
        preload=(),
        **environment,
    ):
        """`on` gives the daemons, which share the ranks out in equal blocks.

        Ranks are forked, unless they have a prefix: `["env"]` gives each a new interpreter.
        """
        daemons = on or self._daemons()
        job = job or f"test-{secrets.token_hex(4)}"
        program = self._directory / f"program{len(self._started)}"
        program.write_bytes(cloudpickle.dumps(function))
        started = []
        for rank in range(size) if ranks is None else ranks:
            daemon = daemons[rank * len(daemons) // size]
            variables = {
                "RANK": rank,
                "WORLD_SIZE": size,
                "RANKLINK_JOB": job,
                "RANKLINK_RUN_DIR": daemon.run_dir,
                "RANKLINK_ROOT": daemons[0].address if len(daemons) > 1 else "",
                "RANKLINK_TIMEOUT": round(60 * SLOWNESS),
                "OPENBLAS_NUM_THREADS": 1,
                **self._environment,
                **environment,
            }
            path = self._directory / f"rank{len(self._started)}"
            variables = {name: str(value) for name, value in variables.items()}
            started.append(Rank(program, path, variables, [*daemon.prefix, *prefix], preload, rank))
            self._started.append(started[-1])
        return Job(job, started)

    def __call__(self, function, size=2, **options):
        return self.start(function, size, **options).results()

    def close(self):
        for rank in self._started:
            rank.kill()


def start_each(launch, function, own, **options):
    """Starts one job, in which rank n also has the options `own[n]`."""
    name = f"test-{secrets.token_hex(4)}"
    jobs = [
        launch.start(function, len(own), ranks=[n], job=name, **options, **mine)
        for n, mine in enumerate(own)
    ]
    return Job(name, [job.ranks[0] for job in jobs])


def each(name, ranks):
    """The names of one flag for each rank."""
    return [f"{name}-{rank}" for rank in ranks]


class Flags:
    """Lets a test and its ranks wait for each other without using ranklink."""

    def __init__(self, directory):
        self._directory = directory

    def set(self, name):
        (self._directory / f"flag-{name}").touch()

    def meet(self, name, rank, ranks):
        """Waits until each of `ranks` has come to the same point."""
        self.set(f"{name}-{rank}")
        self.wait(*each(name, ranks))

    def is_set(self, name):
        return (self._directory / f"flag-{name}").exists()

    def wait(self, *names):
        deadline = time.monotonic() + JOB_PATIENCE
        while not all(map(self.is_set, names)):
            assert time.monotonic() < deadline, f"never set: {names}"
            time.sleep(TICK)
