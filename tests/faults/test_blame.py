"""Blaming a rank needs evidence. Packet loss and the cgroup freezer are in tests/system."""

import signal

import numpy as np
import pytest

import ranklink
from tests.tools.daemons import eventually
from tests.tools.inside import connections, die, exchange, freeze, raises, reset, thaw
from tests.tools.patience import SLOWNESS
from tests.tools.ranks import KILLED, each

LARGE = 128 << 20


def all_reduce(group, _, data):
    group.all_reduce(data)


def all_reduce_in_a_subgroup(_, subgroup, data):
    subgroup.all_reduce(data)


def ring(group, _, data):
    out, back = np.split(data, 2)
    sending = group.isend(out, (group.rank + 1) % group.size)
    group.recv(back, (group.rank - 1) % group.size)
    sending.wait()


@pytest.mark.parametrize("step", [all_reduce, all_reduce_in_a_subgroup, ring])
def test_why_blames_nobody_in_a_healthy_job(nodes, launch, flags, repeats, step):
    def rank(group):
        subgroup = group.new_group(range(4))
        data, is_over = np.zeros(LARGE // 4, np.float32), np.zeros(1, np.uint8)
        while not is_over[0]:
            step(group, subgroup, data)
            flags.set(f"running-{group.rank}")
            is_over[0] = flags.is_set("seen")
            group.all_reduce(is_over)

    job = launch.start(rank, 4, on=nodes)
    job.wait_for(flags, *each("running", range(4)))
    for number in range(repeats(6, 100)):
        diagnosis = nodes[number % 2].report("why", job.name)
        assert diagnosis["culprits"] == [], diagnosis
    flags.set("seen")
    job.results()


def test_a_deadlock_is_found_while_its_ranks_serve_other_traffic(nodes, launch, flags):
    def rank(group):
        if group.rank == 1:
            channel = group.create_channel(0, "t")
            remote, data = channel.remote("inbox"), bytearray(1 << 20)
            flags.set("putting")
            while not flags.is_set("seen"):
                channel.put(data, remote)
            return group.barrier()
        if group.rank == 0:
            group.create_channel(1, "t", memory=[group.allocate(1 << 20, "inbox")])
        stuck = group.irecv(bytearray(1), 2 - group.rank)
        while not flags.is_set("seen"):
            with raises(ranklink.Timeout):
                stuck.wait(1)
        return group.barrier()

    def blamed():
        return {(c["rank"], c["cause"]) for c in nodes[0].report("why", job.name)["culprits"]}

    job = launch.start(rank, 3, on=nodes)
    job.wait_for(flags, "putting")
    eventually(lambda: blamed() == {(0, "deadlock"), (2, "deadlock")})
    flags.set("seen")
    job.results()


def stop(daemon):
    freeze(daemon.process.pid)
    return lambda: thaw(daemon.process.pid)


def kill(daemon):
    daemon.stop(signal.SIGKILL)
    return daemon.start


def spare(_):
    return lambda: None


@pytest.mark.parametrize("outage", [spare, stop, kill])
def test_a_reset_connection_is_no_death(start_nodes, launch, flags, outage):
    def rank(group):
        peer = 1 - group.rank
        cut = group.create_channel(peer, "cut")
        (connection,) = connections()
        kept = group.create_channel(peer, "kept")
        flags.set(f"ready-{group.rank}")
        flags.wait("down")
        if group.rank == 0:
            reset(connection)
        if outage is spare:
            exchange(cut)
        else:
            # Only the daemons can make a new connection, and they stay away for too long.
            with raises(ranklink.PeerLost, "no new one", cause="link_down", ranks=[peer]):
                cut.recv(bytearray(1))
        exchange(kept)
        flags.set(f"heard-{group.rank}")
        group.barrier()

    daemons = start_nodes(2, "--node-timeout=2")
    job = launch.start(rank, on=daemons)
    job.wait_for(flags, *each("ready", range(2)))
    recoveries = [outage(daemon) for daemon in daemons]
    flags.set("down")
    job.wait_for(flags, *each("heard", range(2)))
    for recover in recoveries:
        recover()
    job.results()


@pytest.mark.parametrize("outage", [stop, kill])
@pytest.mark.parametrize("ending", ["exits", "lives on", "raises"])
def test_a_goodbye_outlasts_its_daemon_s_absence(start_nodes, launch, flags, outage, ending):
    # Rank 0 has no channel with the rank that leaves, so it can hear only from the daemons.
    def rank():
        group = ranklink.init()
        flags.set(f"ready-{group.rank}")
        if group.rank == 0:
            phrases = ["KeyError: 'lr'"] if ending == "raises" else []
            with raises(ranklink.PeerLost, *phrases, cause="left", ranks=[1]):
                group.recv(bytearray(1), 1)
            flags.set("heard")
            return
        flags.wait("down")
        if ending == "raises":
            with raises(KeyError), group:
                raise KeyError("lr")
        group.close()
        flags.set("closed")
        if ending == "lives on":
            flags.wait("heard")

    daemons = start_nodes(2)
    job = launch.start(rank, on=daemons)
    job.wait_for(flags, *each("ready", range(2)))
    recover = outage(daemons[1])
    flags.set("down")
    job.wait_for(flags, "closed")
    if ending != "lives on":
        job.ranks[1].process.wait()
    recover()
    job.results()


def test_a_death_is_seen_with_no_daemon_to_ask(start_nodes, launch, flags):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        flags.set(f"ready-{group.rank}")
        flags.wait("down")
        if group.rank == 1:
            die()
        with raises(ranklink.PeerLost, cause="died", ranks=[1]):
            channel.recv(bytearray(1))
        flags.set("heard")

    (daemon,) = start_nodes(1)
    job = launch.start(rank, on=[daemon])
    job.wait_for(flags, *each("ready", range(2)))
    recover = stop(daemon)
    flags.set("down")
    job.wait_for(flags, "heard")
    recover()
    assert job.results() == [None, KILLED]


@pytest.mark.parametrize("meanwhile", ["computes", "receives"])
def test_a_rank_whose_subgroup_collective_runs_in_the_background_is_not_blamed(
    nodes, launch, flags, meanwhile
):
    def rank(group):
        subgroup, data = group.new_group(range(4)), np.zeros(4000)
        subgroup.all_reduce(data, algorithm="hd")
        # With halving and doubling, rank 3 waits for rank 0 only by way of rank 1 or 2.
        if group.rank == 0:
            flags.wait("blamed")
        work = subgroup.all_reduce(data, algorithm="hd", async_op=True)
        if group.rank == 3:
            with raises(ranklink.Timeout, cause="not_calling", ranks=[0]):
                work.wait(timeout=SLOWNESS)
            flags.set("blamed")
            for peer in (1, 2):
                group.send(b"!", peer)
        elif group.rank > 0:
            if meanwhile == "computes":
                flags.wait("blamed")
            group.recv(bytearray(1), 3)
        work.wait()

    launch(rank, 4, on=nodes)
