"""Faults that users of similar systems have reported. Those about regions are in tests/contract."""

import os
import resource
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import psutil
import pytest

import ranklink
from ranklink._channels.end import End
from tests.tools.daemons import eventually, free_port, holdings
from tests.tools.inside import freeze, raises, thaw


def test_eight_jobs_with_the_same_settings_share_one_port(daemon, launch, flags):
    def rank(group):
        group.all_reduce(total := np.array([os.getpid()]))
        assert not [c for c in psutil.Process().net_connections("tcp") if c.status == "LISTEN"]
        flags.set(f"{group.name}-{group.rank}")
        flags.wait("counted")
        return int(total[0])

    ports = daemon.ports()
    jobs = [launch.start(rank, 4, RANKLINK_TRANSPORT="tcp" * (n % 2)) for n in range(8)]
    flags.wait(*(f"{job.name}-{n}" for job in jobs for n in range(4)))
    assert daemon.ports() == ports
    flags.set("counted")
    for job in jobs:
        assert job.results() == [sum(rank.pid for rank in job.ranks)] * 4


def test_two_jobs_on_one_endpoint_keep_their_bytes_apart(nodes, launch, flags):
    port = free_port()

    def rank(group):
        side = "remote" if group.rank else "local"
        channel = group.create_channel(1 - group.rank, "t", **{side: f"127.0.0.2:{port}"})

        def exchange():
            inbox = bytearray(3)
            channel.send(group.name.encode())
            channel.recv(inbox)
            return inbox.decode()

        flags.set(f"{group.name}-{group.rank}")
        flags.wait("one-0", "one-1", "two-0", "two-1")
        heard = [exchange()]
        if group.name == "one":
            group.barrier()
            channel.destroy()
            flags.set("destroyed")
        else:
            flags.wait("destroyed")
            heard.append(exchange())
            again = group.create_channel(1 - group.rank, "u", **{side: f"127.0.0.2:{port}"})
            assert again.transport == "tcp"
        return heard

    one, two = (launch.start(rank, on=nodes, job=name) for name in ("one", "two"))
    assert one.results() == [["one"]] * 2
    assert two.results() == [["two", "two"]] * 2
    eventually(lambda: port not in nodes[0].ports())


@pytest.mark.timeout(600)
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_churn_leaves_nothing_behind(make_daemon, launch, flags, repeats, transport):
    cycles, taken_port = repeats(150, 2000), free_port()

    def cycle(group, number):
        peer = 1 - group.rank
        with group.allocate(4096, "r") as region:
            if number % 10 == 0:
                with raises(ranklink.Timeout):
                    group.create_channel(peer, f"{group.rank}", memory=[region], timeout=0.001)
                with raises(ranklink.Unavailable, "cannot listen"):
                    group.create_channel(peer, "f", local=f"127.0.0.1:{taken_port}")
            channel = group.create_channel(peer, "t", memory=[region])
            channel.put(np.array([number]), channel.remote("r"), notify=0)
            channel.wait(0)
            assert region.array(np.int64)[0] == number
            group.barrier()
            if number % 3 != group.rank:
                channel.destroy()
            group.barrier()

    def rank(group):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        group.barrier()
        time.sleep(0.2)
        before = holdings()
        flags.set(f"ready-{group.rank}")
        flags.wait("measured")
        for number in range(cycles):
            cycle(group, number)
        eventually(lambda: is_back(holdings(), before))
        flags.set(f"done-{group.rank}")
        return flags.wait("checked")

    daemon = make_daemon(prefix=["prlimit", "--nofile=256"]).start()
    with socket.create_server(("127.0.0.1", taken_port)):
        job = launch.start(rank, on=[daemon], RANKLINK_TRANSPORT=transport)
        job.wait_for(flags, "ready-0", "ready-1")
        before = holdings(daemon.process.pid)
        flags.set("measured")
        job.wait_for(flags, "done-0", "done-1")
    eventually(lambda: is_back(holdings(daemon.process.pid), before))
    assert daemon.status()["totals"]["channel_ends"] == 2
    flags.set("checked")
    job.results()


def is_back(now, before):
    # gRPC sizes its own pool of threads, a few either way.
    return now[0] <= before[0] and now[1] <= before[1] + 4 and now[2] == before[2]


@pytest.mark.parametrize("shortage", ["descriptors", "address space"])
def test_a_real_shortage_is_an_error_at_create_time(launch, shortage):
    def rank(group):
        group.barrier()
        group.create_channel(1 - group.rank, "warm-up")
        if group.rank == 1:
            with starved(shortage), raises(ranklink.Unavailable, "create_channel"):
                group.create_channel(0, "t")
            channel = group.create_channel(0, "t")
            channel.notify(0)
            return channel.transport
        # The first try may have got as far as opening this end.
        for _ in range(2):
            with suppress(ranklink.Unavailable, ranklink.StaleHandle, ranklink.PeerLost):
                channel = group.create_channel(1, "t")
                channel.wait(0)
                return channel.transport
        return None

    assert launch(rank) == ["shm", "shm"]


@contextmanager
def limited(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def starved(shortage):
    if shortage == "descriptors":
        os.close(lowest_free := os.dup(0))
        return limited(resource.RLIMIT_NOFILE, lowest_free)

    # Only while the channel is mapped: Python itself cannot run for long with no address space.
    def open_with_no_room(end, open_end=End.open):
        with limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms + (300 << 10)):
            open_end(end)

    return mock.patch.object(End, "open", open_with_no_room)


def interrupted(call):
    """Returns how long a SIGINT took to come out of the call."""
    sent = []

    def interrupt():
        sent.append(time.monotonic())
        # To this thread, which is the harder case: the caller's own wait is not cut short.
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    timer = threading.Timer(0.3, interrupt)
    timer.start()
    with raises(KeyboardInterrupt):
        call()
    timer.join()
    return time.monotonic() - sent[0]


@pytest.mark.alone
def test_sigint_ends_each_blocking_call(make_daemon, launch, flags):
    def rank():
        delays = {}
        if os.environ["RANK"] == "0":
            delays["attach"] = interrupted(lambda: ranklink.init(run_dir=daemon_dir + "-absent"))
            delays["join"] = interrupted(lambda: ranklink.init(job="alone"))
        with ranklink.init() as group:
            channel = group.create_channel(1 - group.rank, "t")
            if group.rank == 1:
                return flags.wait("checked")
            delays["create"] = interrupted(lambda: group.create_channel(1, "never"))
            delays["remote"] = interrupted(lambda: channel.remote("never"))
            delays["recv"] = interrupted(lambda: group.recv(bytearray(1), 1))
            delays["wait"] = interrupted(lambda: channel.wait(0))
            delays["work"] = interrupted(channel.send(bytes(1 << 20), async_op=True).wait)
            delays["destroy"] = interrupted(channel.destroy)
            delays["barrier"] = interrupted(group.barrier)
            flags.set("interrupted")
            flags.wait("checked")
            return delays

    daemon = make_daemon().start()
    daemon_dir = str(daemon.run_dir)
    job = launch.start(rank, on=[daemon], RANKLINK_TIMEOUT="")
    job.wait_for(flags, "interrupted")
    assert [each["name"] for each in daemon.status()["jobs"]] == [job.name]
    assert {channel["state"] for channel in daemon.channels()} == {"ready"}
    flags.set("checked")
    delays = job.results()[0]
    assert len(delays) == 9
    assert max(delays.values()) < 0.2, delays


@pytest.mark.alone
def test_sigint_ends_a_call_to_a_frozen_daemon(make_daemon, launch, flags):
    def rank(group):
        group.barrier()
        if group.rank == 1:
            return flags.wait("done")
        freeze(pid)
        delay = max(interrupted(ranklink.init), interrupted(lambda: group.create_channel(1, "t")))
        thaw(pid)
        flags.set("done")
        return delay

    daemon = make_daemon().start()
    pid = daemon.process.pid
    assert launch(rank, on=[daemon])[0] < 0.2
