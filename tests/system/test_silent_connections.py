"""Data connections that lose their packets while the daemons' link works."""

import numpy as np
import pytest

import ranklink
from tests.tools.inside import connections, exchange, freeze, pattern, raises, thaw
from tests.tools.network import cable
from tests.tools.rail_tables import paths_of, write_table
from tests.tools.ranks import each

NODE_TIMEOUT = 4
DAEMON_PORT = 16600


def tell_port(scratch, connection):
    """Only the dialler's port tells one connection from the others."""
    (port,) = {connection.laddr.port, connection.raddr.port} - {DAEMON_PORT}
    (scratch / "port").write_text(str(port))


def drop_it(scratch, hosts):
    for daemon in hosts:
        daemon.host.drop((scratch / "port").read_text())


@pytest.mark.parametrize("traffic", ["idle", "sending", "collective"])
def test_a_silent_connection_is_link_down(start_hosts, launch, flags, scratch, traffic):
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


def test_one_silent_rail_is_link_down(start_hosts, launch, flags, scratch):
    def rank(group):
        peer = 1 - group.rank
        channel = group.create_channel(peer, "t")
        assert len(paths_of(channel)) == 2
        if group.rank == 0:
            tell_port(scratch, *(c for c in connections() if c.laddr.ip == "10.78.2.1"))
        flags.set(f"ready-{group.rank}")
        flags.wait("dropped")
        with raises(ranklink.PeerLost, cause="link_down", ranks=[peer]):
            exchange(channel, nbytes=8 << 20)

    hosts = start_hosts(2, f"--node-timeout={NODE_TIMEOUT}")
    for rail in (1, 2):
        addresses = f"10.78.{rail}.1/24", f"10.78.{rail}.2/24"
        cable(hosts[0].host, hosts[1].host, f"rail{rail}", *addresses)
    ranks = [(n, [(f"10.78.1.{n + 1}", 1), (f"10.78.2.{n + 1}", 1)]) for n in range(2)]
    job = launch.start(rank, on=hosts, RANK_TABLE_FILE=write_table(scratch / "table.json", ranks))
    job.wait_for(flags, *each("ready", range(2)))
    drop_it(scratch, hosts)
    flags.set("dropped")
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
