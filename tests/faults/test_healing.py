"""TCP connections that are reset while both ranks live."""

import json
import signal
import threading

import numpy as np
import pytest

import ranklink
from tests.tools.daemons import eventually, holdings, watching
from tests.tools.inside import (
    connections,
    die,
    exchange,
    freeze,
    pattern,
    raises,
    reset,
    resident_mib,
    thaw,
)
from tests.tools.mixed_traffic import allocate_regions, one_round
from tests.tools.rail_tables import loopback_rails, paths_of, write_table
from tests.tools.ranks import KILLED, each
from tests.tools.reference import check
from tests.tools.resets import resetting


@pytest.fixture(params=["one node", "two nodes", "rails", "encrypted rails"])
def placed(request, scratch):
    if request.param == "one node":
        return {"RANKLINK_TRANSPORT": "tcp"}
    if request.param == "two nodes":
        return {"on": request.getfixturevalue("nodes")}
    table = write_table(scratch / "table.json", [loopback_rails(0), loopback_rails(1)])
    options = {"RANK_TABLE_FILE": table, "RANKLINK_ENCRYPT": int("encrypted" in request.param)}
    return {"on": request.getfixturevalue("rail_nodes"), **options}


def test_everything_takes_effect_once_and_in_order(launch, placed, repeats):
    wanted = repeats(30, 3000)

    def rank(group):
        region, local = allocate_regions(group)
        engine = ("cpu", "cpu_ts")[len(placed) > 1]
        channel = group.create_channel(1 - group.rank, "t", memory=[region], engine=engine)
        group.barrier()
        before, done, number = holdings()[0], np.zeros(1), 0
        with resetting(seed=group.rank) as resets:
            while done < wanted:
                one_round(channel, group.rank, number, region, local)
                exchange(channel, number, 3 << 20)
                check(group, "all_reduce", (10, 50_000, 600_000)[number % 3])
                done[0], number = len(resets), number + 1
                group.all_reduce(done)
        for slot in range(6):
            with raises(ranklink.Timeout):
                channel.wait(slot, timeout=0)
        exchange(channel)
        group.barrier()
        eventually(lambda: holdings()[0] == before)
        group.barrier()

    launch(rank, **placed)


def test_an_idle_channel_heals_and_events_show_it(request, launch, placed, flags, scratch):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "idle")
        flags.meet("ready", group.rank, range(2))
        if group.rank == 0:
            # Of several rails, this is one that nothing is reading.
            reset(max(connections(), key=lambda connection: connection.laddr))
        flags.wait("seen")
        exchange(channel)

    daemon = placed["on"][1] if "on" in placed else request.getfixturevalue("daemon")
    with watching(daemon, "--json", "--job", scratch.name) as reader:
        job = launch.start(rank, **placed, job=scratch.name)
        events = map(json.loads, reader.stdout)
        event = next(e for e in events if (e["kind"], e["rank"]) == ("path_lost", 1))
    assert event["channel"] == "idle_0_1"
    assert "connected to rank 0 again" in event["message"]
    flags.set("seen")
    job.results()


@pytest.mark.parametrize("side", [0, 1])
def test_it_waits_through_a_restart_and_a_close_still_delivers(start_nodes, launch, flags, side):
    sizes = [8, 200_000, 0, 70_000]

    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        assert len(paths_of(channel)) == 2
        exchange(channel)
        flags.set(f"ready-{group.rank}")
        if group.rank == 0:
            flags.wait("frozen")
            for size in sizes:
                channel.send(pattern(size))
            # The rest is more than the frozen rank's kernel takes.
            for _ in range(6):
                channel.send(pattern(250_000))
            reset(connections()[0])
            flags.set("sent")
            return
        flags.wait("sent")
        for size in sizes + [250_000] * 6:
            channel.recv(inbox := np.zeros(size, np.uint8))
            assert np.array_equal(inbox, pattern(size))
        with raises(ranklink.PeerLost, cause="left"):
            channel.recv(bytearray(1))

    # Their ports are opened on demand, so the next daemon must open them again.
    daemons = start_nodes(2, subnets=3)
    table = write_table(daemons[0].run_dir.parent / "t.json", [*map(loopback_rails, (0, 1))])
    job = launch.start(rank, on=daemons, RANK_TABLE_FILE=table)
    job.wait_for(flags, *each("ready", range(2)))
    daemons[side].stop(signal.SIGKILL)
    freeze(job.ranks[1].pid)
    flags.set("frozen")
    job.wait_for(flags, "sent")
    thaw(job.ranks[1].pid)
    daemons[side].start()
    job.results()


def test_a_frozen_peer_is_no_lost_path(start_nodes, launch, flags):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        flags.set(f"ready-{group.rank}")
        flags.wait("frozen")
        if group.rank == 0:
            buffer = pattern(256 << 10)
            for _ in range(3):
                reset(eventually(connections)[0])
                channel.send(buffer)
                buffer += 1
            with raises(ranklink.Timeout, cause="frozen"):
                channel.wait(0, timeout=1.5)
            flags.set("waited")
            return channel.wait(0)
        for number in range(3):
            channel.recv(inbox := np.zeros(256 << 10, np.uint8))
            assert np.array_equal(inbox, pattern(256 << 10) + np.uint8(number))
        return channel.notify(0)

    job = launch.start(rank, on=start_nodes(2, "--node-timeout=1"))
    job.wait_for(flags, *each("ready", range(2)))
    freeze(job.ranks[1].pid)
    flags.set("frozen")
    job.wait_for(flags, "waited")
    thaw(job.ranks[1].pid)
    job.results()


def test_a_rank_that_dies_while_it_heals_is_named(start_nodes, launch, flags):
    def rank(group):
        group.barrier()
        flags.set(f"ready-{group.rank}")
        flags.wait("frozen")
        if group.rank == 1:
            reset(*connections())
            threading.Timer(0.05, die).start()
        with raises(ranklink.PeerLost, cause="died", ranks=[1]):
            group.recv(bytearray(1), 1 - group.rank)

    daemons = start_nodes(2)
    job = launch.start(rank, on=daemons)
    job.wait_for(flags, *each("ready", range(2)))
    freeze(daemons[1].process.pid)
    flags.set("frozen")
    job.ranks[1].process.wait()
    thaw(daemons[1].process.pid)
    assert job.results() == [None, KILLED]


def test_an_excluded_rank_does_not_heal(launch, nodes, flags):
    def rank(group):
        inbox = group.allocate(8, "inbox")
        if group.rank == 1:
            flags.wait("frozen")
            return group.shrink(exclude=[2]).barrier()
        channel = group.create_channel(2 - group.rank, "t", memory=[inbox])
        remote = channel.remote("inbox")
        flags.set(f"ready-{group.rank}")
        flags.wait("frozen")
        if group.rank == 2:
            with raises(ranklink.Error):
                channel.put(b"intruder", remote)
            return flags.set("refused")
        reset(*connections())
        group.shrink(exclude=[2]).barrier()
        flags.set("shrunk")
        flags.wait("refused")
        return inbox.array().any()

    job = launch.start(rank, 3, on=nodes)
    job.wait_for(flags, *each("ready", (0, 2)))
    freeze(job.ranks[2].pid)
    flags.set("frozen")
    job.wait_for(flags, "shrunk")
    thaw(job.ranks[2].pid)
    assert job.results() == [False, None, None]


def test_replay_memory_is_bounded(launch, nodes, repeats):
    count = repeats(500, 50_000)

    def rank(group):
        channel, large = group.create_channel(1 - group.rank, "t"), np.ones(64 << 20, np.uint8)
        move = channel.recv if group.rank else channel.send
        before, peak = resident_mib(), 0
        for size in [len(large)] + [200_000] * count:
            move(large[:size])
            peak = max(peak, resident_mib())
        return peak - before

    assert max(launch(rank, on=nodes)) < 16
