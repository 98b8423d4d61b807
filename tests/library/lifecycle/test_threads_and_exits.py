"""Calls that race each other, and the ways in which a process can end."""

import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
import pytest

import ranklink
from ranklink._lifecycle import process_exit
from tests.tools.daemons import eventually
from tests.tools.inside import raises
from tests.tools.patience import PATIENCE


def test_threads_that_create_one_channel_can_use_each_other_s_regions(launch):
    def rank(group):
        regions = [group.allocate(1, f"r{n}") for n in range(4)]

        def create_and_put(tag, region):
            channel = group.create_channel(1 - group.rank, tag, memory=[region])
            for other in regions:
                channel.put(b"\1", channel.remote(other.name))
            return channel.reused

        with ThreadPoolExecutor(4) as pool:
            made = [sorted(pool.map(create_and_put, [str(n)] * 4, regions)) for n in range(10)]
        group.barrier()
        return made

    assert launch(rank) == [[[False, True, True, True]] * 10] * 2


def test_creating_again_as_soon_as_the_peer_has_destroyed_gives_a_new_channel(launch):
    def rank(group):
        ids = set()
        for _ in range(40):
            channel = group.create_channel(1 - group.rank, "t")
            ids.add(channel.id)
            if group.rank == 0:
                channel.destroy()
            else:
                with raises(ranklink.StaleHandle):
                    channel.wait(0)
        group.barrier()
        return len(ids)

    assert launch(rank) == [40, 40]


def test_closing_the_group_ends_other_threads_calls(launch, flags):
    def rank(group):
        if group.rank == 1:
            return flags.wait("closed")
        calls = [lambda: group.create_channel(1, "t"), lambda: group.recv(bytearray(1), 1)]
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(call) for call in calls]
            with raises(ranklink.Timeout):
                group.recv(bytearray(1), 1, tag=1, timeout=0.05)
            group.close()
            assert not wait(futures, PATIENCE).not_done
        flags.set("closed")
        return [type(future.exception()) for future in futures]

    assert launch(rank)[0] == [ranklink.StaleHandle] * 2


def test_a_daemon_thread_in_a_call_does_not_spoil_the_exit(launch):
    def rank():
        group = ranklink.init()
        has_polled = threading.Event()

        def poll():
            while True:
                with suppress(ranklink.Error):
                    group.recv(bytearray(1), timeout=0.001)
                has_polled.set()

        threading.Thread(target=poll, daemon=True).start()
        return has_polled.wait(60)

    assert launch(rank) == [True, True]


@pytest.mark.parametrize("ending", ["close in a handler", "forked worker"])
def test_pending_sends_and_barriers_are_finished(launch, ending):
    def send_and_end():
        group = ranklink.init()
        group.isend(np.ones(1 << 20), 1)
        group.barrier(async_op=True)
        if ending == "close in a handler":
            try:
                next(iter(()))
            except StopIteration:
                group.close()

    def sender():
        if ending == "close in a handler":
            return send_and_end()
        worker = multiprocessing.get_context("fork").Process(target=send_and_end)
        worker.start()
        return worker.join()

    def receiver(group):
        inbox = np.zeros(1 << 20)
        with raises(ranklink.Timeout):
            group.recv(inbox, 0, tag=1, timeout=0.3)
        group.recv(inbox, 0)
        group.barrier()
        with raises(ranklink.PeerLost, cause="left"):
            group.recv(inbox, 0)
        return inbox.sum()

    sending = launch.start(sender, ranks=[0])
    assert launch(receiver, ranks=[1], job=sending.name) == [1 << 20]
    sending.results()


def has_worker_returned():
    """Which of the two flags is set first depends on the release of Python."""
    return multiprocessing.util._exiting or threading._SHUTTING_DOWN


def in_a_worker(function):
    def rank():
        worker = multiprocessing.get_context("fork").Process(target=function)
        worker.start()
        worker.join()
        return worker.exitcode

    return rank


@pytest.mark.parametrize("runner", ["thread", "executor", "thread of a thread"])
@pytest.mark.parametrize("status", [0, 3])
def test_a_worker_s_group_outlives_the_threads_that_use_it(launch, runner, status):
    def work():
        group = ranklink.init()

        def send_late():
            # By now, the worker's target has returned and its exit hooks have run.
            eventually(has_worker_returned)
            time.sleep(0.1)
            group.send(b"late", 1)

        if runner == "executor":
            ThreadPoolExecutor().submit(send_late)
        elif runner == "thread":
            threading.Thread(target=send_late).start()
        else:
            threading.Timer(0.1, threading.Thread(target=send_late).start).start()
        sys.exit(status)

    def receiver(group):
        group.recv(inbox := bytearray(4), 0)
        with raises(ranklink.PeerLost, cause="left") as caught:
            group.recv(inbox, 0)
        return inbox, "after SystemExit" in str(caught.error)

    worker = launch.start(in_a_worker(work), ranks=[0])
    assert launch(receiver, ranks=[1], job=worker.name) == [(b"late", bool(status))]
    assert worker.results() == [status]


def test_a_group_that_a_thread_joins_after_its_worker_has_returned_is_left_cleanly(launch, flags):
    def send_late():
        eventually(has_worker_returned)
        time.sleep(0.1)
        ranklink.init().isend(np.ones(1 << 20), 1)
        flags.set("sent")

    def receiver(group):
        flags.wait("sent")
        group.recv(inbox := np.zeros(1 << 20), 0)
        with raises(ranklink.PeerLost, cause="left"):
            group.recv(inbox, 0)
        return bool(inbox.all())

    def work():
        threading.Thread(target=send_late).start()

    worker = launch.start(in_a_worker(work), ranks=[0])
    assert launch(receiver, ranks=[1], job=worker.name) == [True]
    assert worker.results() == [0]


def test_a_failed_worker_leaves_though_its_thread_waits_for_the_peer(launch):
    def work():
        process_exit._GRACE_AFTER_FAILURE = 0.1
        group = ranklink.init(timeout=1000)
        ThreadPoolExecutor().submit(group.recv, bytearray(1), 1)
        sys.exit(3)

    def peer(group):
        with raises(ranklink.PeerLost, "after SystemExit: 3", cause="left"):
            group.recv(bytearray(1), 0)

    worker = launch.start(in_a_worker(work), ranks=[0])
    launch(peer, ranks=[1], job=worker.name)
    assert worker.results() == [3]


def test_an_exception_leaves_without_waiting_for_sends_and_tells_the_peer(launch):
    def rank():
        with (
            raises(KeyError),
            ranklink.init(timeout=1000) as group,
            group.create_channel(1 - group.rank, "t") as channel,
        ):
            if group.rank == 1:
                with raises(ranklink.PeerLost, "after KeyError: 'oops'", cause="left"):
                    group.recv(bytearray(1), 0, tag=1)
            else:
                channel.send(bytes(1 << 20), async_op=True)
                group.isend(bytes(1 << 20), 1)
            raise KeyError("oops")
        return group.rank

    assert launch(rank) == [0, 1]
