"""Runs the model's steps in real ranks, and checks each outcome."""

import secrets
import socket
import struct
from collections import defaultdict
from functools import partial
from itertools import cycle
from multiprocessing.connection import Connection
from select import select

import numpy as np

from ranklink.v1.node_pb2 import DiagnoseRequest
from ranklink.v1.node_pb2_grpc import NodeServiceStub
from tests.chaos import rank as rank_program
from tests.chaos.model import Model
from tests.tools.daemons import eventually
from tests.tools.patience import JOB_PATIENCE, PATIENCE, SLOWNESS
from tests.tools.ranks import KILLED
from tests.tools.raw_rank import RawRank

_SEND_PATIENCE = struct.pack("ll", int(JOB_PATIENCE), 0)


class RandomJob:
    def __init__(self, random, launch, daemons, scratch):
        size = random.randint(2, 5)
        async_ranks = {rank for rank in range(size) if random.random() < 0.5}
        self.random, self.model = random, Model(random, size, async_ranks)
        self.daemons = daemons[: random.choice([1, 2, 2])]
        self.dead = []
        self._pipes = {}
        # They take turns. A random choice in a polling loop would make runs differ.
        self._askers = (rank for rank in cycle(range(size)) if rank in self.model.live)
        self._scratch = scratch
        self._launch = partial(
            launch.start,
            size=size,
            on=self.daemons,
            preload=["tests.chaos.rank"],
            RANKLINK_TIMEOUT=30 * SLOWNESS,
            RANKLINK_TRANSPORT=random.choice(["", "", "", "tcp"]),
            TEST_FORBID_PTRACE=random.choice(["", "", "1"]),
        )
        self._async_ranks = async_ranks
        self._job = self._start_ranks()
        self.ranks = self._job.ranks

    def _start_ranks(self, **options):
        """Returns once they have joined."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := str(self._scratch / secrets.token_hex(4)))
            listener.listen()
            job = self._launch(partial(rank_program.serve, address, self._async_ranks), **options)
            for _ in job.ranks:
                assert select([listener], [], [], PATIENCE)[0], job.results(patience=0)
                connection, _ = listener.accept()
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_PATIENCE)
                pipe = Connection(connection.detach())
                self._pipes[pipe.recv()] = pipe
        return job

    def kill(self, rank):
        self.ranks[rank].kill()
        self.dead.append(rank)
        self.model.forget(rank)

    def replace_the_dead(self):
        """The survivors must be in `recover`."""
        dead, self.dead = self.dead, []
        for rank in dead:
            self._pipes.pop(rank).close()
        started = self._start_ranks(ranks=dead, job=self._job.name, RANKLINK_REPLACE=1)
        for rank, process in zip(dead, started.ranks, strict=True):
            self.ranks[rank] = process
        self.model.regroup(range(len(self.ranks)))

    def start(self, steps):
        for rank, its in _by_rank(steps).items():
            self._pipes[rank].send([step.call for step in its])
        return steps

    def collect(self, steps):
        """Each step with its outcome. A rank that has been failed reports none."""
        ended = []
        for rank, its in _by_rank(steps).items():
            if rank not in self.dead:
                pipe = self._pipes[rank]
                assert pipe.poll(JOB_PATIENCE), self._describe(steps, f"rank {rank} is stuck")
                try:
                    ended += zip(its, pipe.recv(), strict=True)
                except EOFError:
                    raise AssertionError(self.ranks[rank].output()) from None
        return ended

    def finish(self, steps):
        """Every step must succeed, unless it needs a rank that has died."""
        ended = self.collect(steps)
        failed, wrong = set(), []
        for step, outcome in ended:
            if outcome.failure and step.needs & {*self.dead} and self.is_death(outcome.failure):
                failed.add(step.call.rank)
            elif outcome.failure:
                wrong.append(f"{step.call} failed: {outcome.failure}")
            elif step.call.method == "array" and step.call.rank in failed:
                continue  # After a failed put or get, the bytes are undefined.
            elif not _is_right(step, outcome):
                wrong.append(f"{step.call} gave wrong data")
        assert not wrong, self._describe(steps, "\n".join(wrong))

    def run(self, steps):
        self.finish(self.start(steps))

    def failures(self, steps):
        return [outcome.failure for _, outcome in self.collect(steps)]

    def is_death(self, failure):
        """After several deaths, the first leads."""
        is_true = failure.ranks[:1] == (self.dead[0],) and {*failure.ranks} <= {*self.dead}
        return (failure.kind, failure.cause) == ("PeerLost", "died") and is_true

    def diagnose(self):
        with RawRank(self._daemon_of(next(self._askers)).run_dir) as asker:
            asker.attach()
            request = DiagnoseRequest(job=self._job.name)
            return NodeServiceStub(asker.api).Diagnose(
                request, metadata=asker.metadata, timeout=PATIENCE
            )

    def culprits(self):
        """Those that `why` names, apart from the dead, which it must name."""
        named = {(each.rank, each.cause) for each in self.diagnose().culprits}
        dead = {(rank, "died") for rank in self.dead}
        assert dead <= named
        return named - dead

    def wait_until_waiting(self, ranks):
        def are_waiting():
            states = self.diagnose().ranks
            return all(
                any(not wait.HasField("lapsed") for wait in states[rank].activity.waits)
                for rank in ranks
            )

        eventually(are_waiting)

    def wait_until_restored(self):
        for daemon in self.daemons:
            here = [rank for rank in self.model.live if self._daemon_of(rank) is daemon]
            eventually(partial(_are_running, daemon, here))

    def close(self):
        for rank, pipe in self._pipes.items():
            with pipe:
                if rank not in self.dead:
                    pipe.send(None)
        expected = [KILLED if rank in self.dead else None for rank in range(len(self.ranks))]
        assert self._job.results() == expected

    def _daemon_of(self, rank):
        return self.daemons[rank * len(self.daemons) // len(self.ranks)]

    def _describe(self, steps, problem):
        outputs = filter(None, (rank.output() for rank in self.ranks))
        calls = (str(step.call) for step in steps)
        return "\n".join([problem, f"dead: {self.dead}; the calls:", *calls, *outputs])


def _are_running(daemon, ranks):
    held = daemon.held()
    return all(held.get(rank, [""])[0] == "running" for rank in ranks)


def _by_rank(steps):
    by_rank = defaultdict(list)
    for step in steps:
        by_rank[step.call.rank].append(step)
    return by_rank


def _is_right(step, outcome):
    expected = [step.writes.get(number, arg) for number, arg in enumerate(step.call.args)]
    if step.call.method == "register":
        expected = outcome.args  # Later calls write to it, and `array` checks that.
    pairs = zip([step.returns, *expected], [outcome.result, *outcome.args], strict=True)
    return all(np.array_equal(*pair) for pair in pairs)
