"""Daemons that stop and start under running ranks. Random kills are in tests/system."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import ranklink
from ranklink.v1 import attach_pb2
from tests.tools.daemons import eventually
from tests.tools.inside import die, exchange, raises
from tests.tools.ranks import KILLED, each
from tests.tools.raw_rank import RawRank
from tests.tools.traffic import Traffic


def test_traffic_outlives_restarts_and_a_passing_node(start_nodes, launch, flags):
    root, other, unrelated = start_nodes(3)
    traffic = Traffic(launch, flags, [root, other])
    assert launch(lambda group: group.barrier() or group.size, on=[root, unrelated]) == [2, 2]
    unrelated.stop()
    traffic.wait_for_progress()
    other.stop()
    other.start()
    traffic.wait_for_progress()
    for daemon in (root, other):
        daemon.stop(signal.SIGKILL)
    # An upgrade is a restart, perhaps with other settings.
    root.command.append("--node-timeout=20")
    for daemon in (other, root):
        daemon.start(wait=False)
    traffic.wait_for_progress()
    assert traffic.finish() == {"shm", "tcp"}


def test_commands_in_the_gap_wait_and_take_effect_once(start_nodes, launch, flags):
    def rank(group):
        peer = 1 - group.rank
        kept, destroyed = (group.create_channel(peer, tag) for tag in ("kept", "destroyed"))
        region = group.register(np.array([group.rank + 10]), "r")
        flags.set(f"ready-{group.rank}")
        flags.wait("down")
        with ThreadPoolExecutor() as pool:
            commands = [
                pool.submit(group.create_channel, peer, "new"),
                pool.submit(kept.update_mem, add=[region]),
                pool.submit(destroyed.destroy),
            ]
            exchange(kept)
            time.sleep(0.2)
            assert not any(command.done() for command in commands[:2])
            flags.set(f"waiting-{group.rank}")
            new, *_ = [command.result() for command in commands]
        exchange(new)
        got = np.zeros(1, np.int64)
        kept.get(got, kept.remote("r"))
        flags.set(f"done-{group.rank}")
        flags.wait("seen")
        return new.reused, got[0]

    daemons = start_nodes(2)
    job = launch.start(rank, on=daemons)
    job.wait_for(flags, *each("ready", range(2)))
    for daemon in daemons:
        daemon.stop(signal.SIGKILL)
    flags.set("down")
    job.wait_for(flags, *each("waiting", range(2)))
    for daemon in daemons:
        daemon.start(wait=False)
    job.wait_for(flags, *each("done", range(2)))
    for daemon in daemons:
        ends = [(e["tag"], e["local_version"], e["remote_version"]) for e in daemon.channels()]
        assert sorted(ends) == [("kept", 1, 1), ("new", 0, 0)]
    flags.set("seen")
    assert job.results() == [(False, 11), (False, 10)]


def test_a_rank_that_dies_in_the_gap_is_noticed(start_nodes, launch, flags):
    # Ranks 0 and 2 have channels to the one that dies. Rank 1 can hear only from the daemons.
    def rank(group):
        if group.rank == 3:
            for peer in (0, 2):
                group.create_channel(peer, "t")
        elif group.rank != 1:
            channel = group.create_channel(3, "t")
        flags.set(f"ready-{group.rank}")
        flags.wait("down")
        if group.rank == 3:
            die()
        with raises(ranklink.PeerLost, cause="died", ranks=[3], node="node1") as caught:
            group.recv(bytearray(1), 3) if group.rank == 1 else channel.wait(0)
        flags.meet("heard", group.rank, range(3))
        return caught.error.pid

    daemons = start_nodes(2)
    job = launch.start(rank, 4, on=daemons)
    job.wait_for(flags, *each("ready", range(4)))
    daemons[1].stop(signal.SIGKILL)
    flags.set("down")
    job.wait_for(flags, "heard-0", "heard-2")
    daemons[1].start()
    assert job.results() == [job.ranks[3].pid] * 3 + [KILLED]


def test_a_node_s_only_rank_dies_in_the_gap(start_nodes, launch, flags):
    def rank(group):
        flags.set(f"ready-{group.rank}")
        with raises(ranklink.PeerLost, cause="died", ranks=[1], node="node1"):
            group.recv(bytearray(1), 1) if group.rank == 0 else flags.wait("killed")

    daemons = start_nodes(2)
    job = launch.start(rank, on=daemons)
    job.wait_for(flags, *each("ready", range(2)))
    daemons[1].stop(signal.SIGKILL)
    job.ranks[1].kill()
    daemons[1].start()
    assert job.results() == [None, KILLED]


def test_a_dead_private_daemon_is_started_again(launch, private, scratch, flags):
    def rank(group):
        before = group.create_channel(1 - group.rank, "before")
        flags.set(f"ready-{group.rank}")
        flags.wait("killed")
        exchange(group.create_channel(1 - group.rank, "after"))
        exchange(before)

    lock = scratch / "ranklink/lock"
    job = launch.start(rank, RANKLINK_RUN_DIR="", **private)
    job.wait_for(flags, *each("ready", range(2)))
    first = int(lock.read_text())
    os.kill(first, signal.SIGKILL)
    eventually(lambda: lock.read_text().strip() not in ("", str(first)))
    flags.set("killed")
    job.results()
    assert psutil.Process(int(lock.read_text())).is_running()


def test_attach_ignores_what_a_later_version_may_add(daemon):
    # Field 1000, with three bytes.
    unknown = b"\xc2\x3e\x03new"
    hello = attach_pb2.Attach.FromString(attach_pb2.Attach(version=7).SerializeToString() + unknown)
    with RawRank(daemon.run_dir) as rank:
        rank.socket.connect(str(daemon.run_dir / "attach.sock"))
        rank.socket.send(attach_pb2.FromRank(attach=hello).SerializeToString() + unknown)
        attached, _ = rank.next("attached")
        assert attached.version == 1
        rank.socket.send(unknown)
        rank.metadata = (("ranklink-token", attached.token),)
        rank.join("later", 0, 1)
        assert daemon.held()[0] == ("running", 0)


def test_regions_outlive_a_restart_between_pairing_and_the_create_s_return(
    make_daemon, launch, flags
):
    async def rank():
        async with ranklink.aio.init() as group:
            region = group.allocate(1, "r")
            creating = asyncio.ensure_future(
                group.create_channel(1 - group.rank, "t", memory=[region])
            )
            if group.rank == 0:
                # The call is sent, and the blocked loop then keeps it from returning.
                await asyncio.sleep(0.01)
                flags.set("asked")
                flags.wait("restored")
                await (await creating).wait(0)
                return region.array()[0]
            flags.wait("asked")
            channel = await creating
            remote = await channel.remote("r")
            flags.set("paired")
            flags.wait("restored")
            return await channel.put(b"\7", remote, notify=0)

    daemon = make_daemon().start()
    job = launch.start(lambda: asyncio.run(rank()), on=[daemon])
    job.wait_for(flags, "paired")
    daemon.stop(signal.SIGKILL)
    daemon.start()
    eventually(lambda: daemon.held() == dict.fromkeys(range(2), ("running", 1)))
    flags.set("restored")
    assert job.results() == [7, None]
