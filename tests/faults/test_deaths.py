"""Ranks that die or leave: who hears of it, what they are told, and what is left behind."""

import os
import random
import signal
import socket
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import ranklink
from ranklink.v1.types_pb2 import Fault
from tests.tools.daemons import eventually, free_port, holdings
from tests.tools.inside import die, exchange, raises
from tests.tools.ranks import KILLED, each


def test_a_failed_set_up_reaches_the_peers_as_the_first_cause(nodes, launch):
    port = free_port()
    address = f"127.0.0.2:{port}"

    def rank():
        with raises(ranklink.Unavailable, "cannot listen", address), ranklink.init() as group:
            if group.rank == 0:
                group.create_channel(2, "t", local=address)
            elif group.rank == 2:
                group.create_channel(0, "t", remote=address)
            elif group.rank == 1:
                group.recv(bytearray(1), 0)
            else:
                group.barrier()

    with socket.create_server(("127.0.0.2", port)):
        launch(rank, 4, on=nodes, RANKLINK_TIMEOUT=120)


@pytest.mark.timeout(600)
def test_a_relaunch_under_the_same_name_gets_no_byte_of_the_last_run(nodes, launch, flags, repeats):
    def rank(group):
        run = int(os.environ["TEST_RUN"])
        mine, inbox = np.full(1 << 16, run), np.zeros(1 << 16, np.int64)
        # The kills are not simultaneous, so the last ranks may hear of the first.
        with suppress(ranklink.PeerLost):
            for step in count():
                sending = group.isend(mine, (group.rank + 1) % 3)
                group.recv(inbox)
                assert (inbox == run).all()
                sending.wait()
                if step == 3:
                    flags.set(f"{run}-{group.rank}")
        flags.wait("killed")

    jobs = []
    for run in range(1, repeats(3, 50) + 1):
        jobs.append(launch.start(rank, 3, on=nodes, job="again", TEST_RUN=run))
        jobs[-1].wait_for(flags, *each(run, range(3)))
        for victim in jobs[-1].ranks:
            victim.process.kill()
    for job in jobs:
        assert job.results() == [KILLED] * 3


def test_survivors_carry_on_and_then_join_a_replacement(nodes, launch, flags):
    def second_generation():
        with ranklink.init() as group:
            region = group.register(np.array([group.rank + 10]), "r")
            channels = group.create_channels(
                ranklink.ChannelSpec(peer, "t", memory=[region])
                for peer in {0, 1, 2} - {group.rank}
            )
            for channel in channels:
                got = np.zeros(1, np.int64)
                channel.get(got, channel.remote("r"))
                assert got[0] == channel.peer + 10
            group.barrier()
            return group.rank

    def first_generation():
        with ranklink.init() as group:
            region = group.allocate(8, "r")
            if group.rank != 1:
                channel = group.create_channel(2 - group.rank, "t", memory=[region])
                remote = channel.remote("r")
            flags.meet("ready", group.rank, range(3))
            if group.rank == 1:
                die()
            for call in (
                lambda: group.recv(bytearray(1), 1),
                lambda: group.recv(bytearray(1)),
                lambda: group.send(b"x", 1),
                lambda: group.create_channel(1, "t"),
                group.barrier,
            ):
                with raises(ranklink.PeerLost, cause="died", ranks=[1], node="node0"):
                    call()
            exchange(channel)
            channel.get(bytearray(8), remote)
            flags.meet("checked", group.rank, (0, 2))
        for call in (lambda: channel.get(bytearray(8), remote), group.barrier):
            with raises(ranklink.StaleHandle):
                call()
        return second_generation()

    first = launch.start(first_generation, 3, on=nodes)
    first.wait_for(flags, *each("checked", (0, 2)))
    replacement = launch.start(second_generation, 3, ranks=[1], on=nodes, job=first.name)
    assert first.results() == [0, KILLED, 2]
    assert replacement.results() == [1]


def test_every_error_of_a_cascade_leads_with_the_first_death(nodes, launch, flags):
    # Each waits for a rank on the other node. Rank 1 dies when it hears, and the others leave.
    waits_for = {0: 2, 2: 1, 1: 3}

    def rank():
        with raises(ranklink.PeerLost, cause="died") as caught, ranklink.init() as group:
            group.barrier()
            flags.meet("ready", group.rank, range(4))
            if group.rank == 3:
                die()
            try:
                group.recv(bytearray(1), waits_for[group.rank])
            finally:
                if group.rank == 1:
                    die()
        return caught.error

    job = launch.start(rank, 4, on=nodes)
    errors = job.results()
    assert errors[1::2] == [KILLED] * 2
    pid = job.ranks[3].pid
    for error in errors[::2]:
        assert (error.ranks[0], error.node, error.pid) == (3, "node1", pid), error
        assert f"rank 3 (node node1, pid {pid}) has died" in str(error)


def test_leaving_and_dying_are_told_apart(nodes, launch, flags):
    def rank(group):
        if group.rank in (0, 3):
            channels = [group.create_channel(peer, "t") for peer in (1, 2)]
        else:
            channels = [group.create_channel(peer, "t") for peer in (0, 3)]
        flags.meet("ready", group.rank, range(4))
        if group.rank == 1:
            for channel in channels:
                channel.send(b"last")
            return None
        if group.rank == 2:
            flags.wait("heard-0", "heard-3")
            die()
        inbox = bytearray(4)
        channels[0].recv(inbox)
        with raises(ranklink.PeerLost, "has left", cause="left", ranks=[1], node="node0"):
            channels[0].recv(inbox)
        flags.set(f"heard-{group.rank}")
        with raises(ranklink.PeerLost, "has died", cause="died", ranks=[2], node="node1"):
            channels[1].wait(0)
        return inbox

    assert launch(rank, 4, on=nodes) == [b"last", None, KILLED, b"last"]


def shared_mib():
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) >> 10 for line in lines if line.startswith("Shmem:"))


@pytest.mark.alone
@pytest.mark.timeout(900)
def test_kills_during_set_up_leave_nothing_behind(make_daemon, launch, flags, repeats):
    region_mib = 64

    def rank():
        flags.meet(os.environ["RANKLINK_JOB"], os.environ["RANK"], range(2))
        with suppress(ranklink.Error), ranklink.init() as group:
            for number in count():
                with group.allocate(region_mib << 20, "r") as region:
                    channel = group.create_channel(1 - group.rank, f"{number}", memory=[region])
                    channel.put(bytes(region_mib << 20), channel.remote("r"))
                    group.barrier()
        flags.wait("killed")

    chance, daemon = random.Random(0), make_daemon().start()
    files, before = {*Path("/dev/shm").iterdir()}, shared_mib()
    for _ in range(repeats(4, 100)):
        job = launch.start(rank, on=[daemon])
        job.wait_for(flags, *each(job.name, range(2)))
        victims = [process.kill for process in job.ranks]
        victims += [lambda: daemon.stop(signal.SIGKILL)] * (chance.random() < 0.6)
        chance.shuffle(victims)
        for kill in victims:
            time.sleep(chance.random() ** 2 * 0.2)
            kill()
        assert job.results(quiet=False) == [KILLED] * 2
        if daemon.process.poll() is not None:
            daemon.start()
        eventually(lambda: not daemon.held())
    assert {*Path("/dev/shm").iterdir()} <= files
    kept = {path.name for path in daemon.run_dir.iterdir()}
    assert kept == {"api.sock", "attach.sock", "goodbyes", "lock", "name-seed"}
    # A rank that began to leave with no daemon has written one, which is kept for ten minutes.
    for goodbye in (daemon.run_dir / "goodbyes").iterdir():
        assert Fault.FromString(goodbye.read_bytes()).cause in ("died", "daemon_down", "link_down")
    eventually(lambda: holdings(daemon.process.pid)[2] == 0)
    descriptors = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
    assert not [path for path in descriptors if "memfd" in os.path.realpath(path)]
    eventually(lambda: shared_mib() < before + region_mib)
