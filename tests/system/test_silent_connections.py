"""Data connections that lose their packets while the daemons' link works."""

import numpy as np
import pytest

import ranklink
from tests.tools.daemons import eventually
from tests.tools.inside import connections, exchange, freeze, pattern, raises, thaw
from tests.tools.network import cable
from tests.tools.rail_tables import paths_of, write_table
from tests.tools.ranks import each
from tests.tools.reference import check

NODE_TIMEOUT = 4
DAEMON_PORT = 16600


def tell_port(scratch, connection):
    """Only the dialler's port tells one connection from the others."""
    (port,) = {connection.laddr.port, connection.raddr.port} - {DAEMON_PORT}
    (scratch / "port").write_text(str(port))


def drop_it(scratch, hosts):
    """And any that would replace it."""
    for daemon in hosts:
        daemon.host.drop((scratch / "port").read_text())
        daemon.host.drop_new_connections()


@pytest.mark.parametrize("traffic", ["idle", "sending", "collective"])
def test_a_path_that_stays_silent_is_link_down(start_hosts, launch, flags, scratch, traffic):
    def rank(group):
        peer, data = 1 - group.rank, np.zeros(8 << 20, np.uint8)
        group.barrier()
        if group.rank == 0:
            tell_port(scratch, *connections())
        kept = group.create_channel(peer, "kept")
        flags.set(f"ready-{group.rank}")
        flags.wait("dropped")
        # A time-out would be the wrong error, and comes long after node_timeout.
        with raises(ranklink.PeerLost, "no packet", cause="link_down", ranks=[peer]):
            if traffic == "collective":
                group.all_reduce(data)
            elif traffic == "sending" and group.rank == 0:
                group.send(data, peer)
            else:
                group.recv(data, peer)
        exchange(kept)

    hosts = start_hosts(2, f"--node-timeout={NODE_TIMEOUT}")
    job = launch.start(rank, on=hosts)
    job.wait_for(flags, *each("ready", range(2)))
    drop_it(scratch, hosts)
    flags.set("dropped")
    job.results()


def test_silent_connections_are_replaced(start_hosts, launch, flags, scratch):
    def rank(group):
        group.barrier()
        idle = group.create_channel(1 - group.rank, "idle")
        if group.rank == 0:
            ports = {address.port for c in connections() for address in (c.laddr, c.raddr)}
            (scratch / "port").write_text(str(ports - {DAEMON_PORT}))
        before = set(connections())
        flags.set(f"ready-{group.rank}")
        flags.wait("dropped")
        check(group, "all_reduce", 1 << 20)
        eventually(lambda: before.isdisjoint(connections()))
        exchange(idle)

    hosts = start_hosts(2, f"--node-timeout={NODE_TIMEOUT}")
    job = launch.start(rank, on=hosts)
    job.wait_for(flags, *each("ready", range(2)))
    hosts[0].host.drop((scratch / "port").read_text())
    flags.set("dropped")
    job.results()


@pytest.mark.parametrize("dead", [1, 2])
def test_a_silent_rail_is_left_out_and_can_come_back(start_hosts, launch, flags, scratch, dead):
    def lost(channel):
        return [path.is_lost for path in channel._end.info.paths]

    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        assert len(paths_of(channel)) == 2
        flags.set(f"ready-{group.rank}")
        flags.wait("dropped")
        exchange(channel, nbytes=8 << 20)
        eventually(lambda: lost(channel) == [dead == 1, dead == 2])
        flags.set(f"healed-{group.rank}")
        flags.wait("reset")
        exchange(channel, 1, 8 << 20)
        eventually(lambda: lost(channel) == [False, False])
        flags.meet("done", group.rank, range(2))

    hosts = start_hosts(2, f"--node-timeout={NODE_TIMEOUT}")
    for rail in (1, 2):
        addresses = f"10.78.{rail}.1/24", f"10.78.{rail}.2/24"
        cable(hosts[0].host, hosts[1].host, f"rail{rail}", *addresses)
    ranks = [(n, [(f"10.78.1.{n + 1}", 1), (f"10.78.2.{n + 1}", 1)]) for n in range(2)]
    job = launch.start(rank, on=hosts, RANK_TABLE_FILE=write_table(scratch / "table.json", ranks))
    job.wait_for(flags, *each("ready", range(2)))
    hosts[0].host.drop_address(f"10.78.{dead}.2")
    flags.set("dropped")
    job.wait_for(flags, *each("healed", range(2)))
    eventually(lambda: hosts[0].channels()[0]["paths"][dead - 1]["is_lost"])
    hosts[0].host.drop_nothing()
    hosts[0].host.reset_connections()
    flags.set("reset")
    job.results()


def test_an_early_time_out_says_link_down_and_a_short_loss_is_ridden_out(
    start_hosts, launch, flags, scratch
):
    def rank(group):
        peer, inbox = 1 - group.rank, bytearray(1)
        group.barrier()
        if group.rank == 0:
            tell_port(scratch, *connections())
        flags.set(f"ready-{group.rank}")
        flags.wait("dropped")
        group.send(b"x", peer)
        receive = group.irecv(inbox, peer)
        with raises(ranklink.Timeout, "carries no packets", cause="link_down", ranks=[peer]):
            receive.wait(2)
        flags.set(f"timed-out-{group.rank}")
        receive.wait()
        return inbox

    hosts = start_hosts(2, "--node-timeout=60")
    job = launch.start(rank, on=hosts)
    job.wait_for(flags, *each("ready", range(2)))
    drop_it(scratch, hosts)
    flags.set("dropped")
    job.wait_for(flags, *each("timed-out", range(2)))
    assert {c["cause"] for c in hosts[0].report("why", job.name)["culprits"]} == {"link_down"}
    for daemon in hosts:
        daemon.host.drop_nothing()
    assert job.results() == [b"x"] * 2


def test_a_frozen_peer_whose_window_is_full_is_not_a_dead_link(start_hosts, launch, flags):
    size = 64 << 20

    def rank(group):
        inbox = group.allocate(size, "inbox")
        channel = group.create_channel(1 - group.rank, "t", memory=[inbox])
        remote = channel.remote("inbox")
        flags.set(f"ready-{group.rank}")
        if group.rank == 1:
            channel.wait(0)
            return np.array_equal(inbox.array(), pattern(size))
        flags.wait("frozen")
        putting = channel.put(pattern(size), remote, notify=0, async_op=True)
        with raises(ranklink.Timeout, cause="frozen", ranks=[1]):
            putting.wait(6)
        flags.set("waited")
        return putting.wait()

    job = launch.start(rank, on=start_hosts(2, "--node-timeout=2"))
    job.wait_for(flags, *each("ready", range(2)))
    freeze(job.ranks[1].pid)
    flags.set("frozen")
    job.wait_for(flags, "waited")
    thaw(job.ranks[1].pid)
    assert job.results() == [None, True]
