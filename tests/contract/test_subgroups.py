"""Groups share default channels, and a group that ends or fails leaves the others alone."""

import signal

import numpy as np
import pytest

import ranklink
from tests.tools.inside import pattern, raises
from tests.tools.patience import SLOWNESS

LARGE = 1 << 20


def check_default_channel(group):
    """Both ranks send before they receive, which needs most of the channel's credit."""
    peer, inbox = 1 - group.rank, np.empty(LARGE, np.uint8)
    for seed in range(24):
        group.send(pattern(65536, seed), peer)
    for seed in range(24):
        group.recv(inbox[:65536], peer)
        assert np.array_equal(inbox[:65536], pattern(65536, seed))
    sending = group.isend(pattern(LARGE), peer)
    group.recv(inbox, peer)
    sending.wait()
    assert np.array_equal(inbox, pattern(LARGE))
    group.barrier()


def test_closing_with_messages_unreceived_gives_their_credit_back(launch):
    def rank(job):
        for _ in range(3):
            with job.new_group([0, 1]) as group:
                for size in [65536] * 27 + [1024] * 32:
                    group.send(bytes(size), 1 - job.rank)
                job.barrier()
            job.barrier()
        check_default_channel(job)

    launch(rank)


def test_a_close_fails_what_the_peer_is_waiting_for_but_not_what_was_sent(launch):
    def rank(job):
        group = job.new_group([0, 1], "some")
        if job.rank == 1:
            own = group.irecv(bytearray(1), 0, tag=5)
            job.barrier()
            sends = [group.isend(pattern(size), 0, tag=1) for size in (8, LARGE)]
            group.close()
            with raises(ranklink.StaleHandle, "the group is closed"):
                own.wait()
            assert [work.wait() for work in sends] == [None, None]
            return check_default_channel(job)
        works = [
            group.irecv(bytearray(1), 1),
            group.irecv(bytearray(1)),
            group.isend(bytes(LARGE), 1),
        ]
        job.barrier()
        later = lambda: group.send(b"x", 1), lambda: group.recv(bytearray(1), 1), group.barrier
        for call in (*(work.wait for work in works), *later):
            with raises(ranklink.PeerLost, "has closed group 'some'", cause="left", ranks=[1]):
                call()
        for size in (8, LARGE):
            group.recv(inbox := np.empty(size, np.uint8), tag=1)
            assert np.array_equal(inbox, pattern(size))
        return check_default_channel(job)

    launch(rank)


def test_a_mismatch_breaks_only_its_group(launch):
    def message(group, size):
        if group.rank == 0:
            group.send(bytes(size + 1), 1)
            group.recv(bytearray(1), 1)
        else:
            group.recv(bytearray(size), 0)

    def splits(group, size):
        in_splits = [size, size + (group.rank == 0)]
        group.all_to_all(bytearray(2 * size), bytes(sum(in_splits)), None, in_splits)
        group.barrier()

    def count(group, size):
        group.all_reduce(np.ones(size + group.rank))

    def rank(job):
        other = job.new_group([0, 1], "other")
        waiting = other.irecv(inbox := bytearray(1), 1 - job.rank)
        for differ in (message, splits, count):
            for size in (8, 60_000, LARGE):
                group = job.new_group([0, 1])
                with raises(ranklink.Mismatch, "differs", ranks=[0, 1]):
                    differ(group, size)
                with raises(ranklink.Mismatch, "differs", ranks=[0, 1]):
                    group.send(b"", 1 - job.rank)
                job.barrier()
                group.close()
        other.send(b"x", 1 - job.rank)
        waiting.wait()
        check_default_channel(job)
        return inbox

    assert launch(rank) == [b"x", b"x"]


# A signal in a call's first 50 ms is handled as the native call returns, and a later one in Python.
@pytest.mark.parametrize("delay", [0.02, 0.1 * SLOWNESS])
def test_a_time_out_or_ctrl_c_breaks_only_its_group(launch, delay):
    calls = [
        lambda group, buffer, **options: group.send(buffer, 1, **options),
        lambda group, buffer, **options: group.all_reduce(buffer, **options),
    ]

    def rank(job):
        job.barrier()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for call in calls:
            for error in (ranklink.Timeout, ranklink.StaleHandle):
                group, buffer = job.new_group([0, 1]), np.ones(LARGE // 4)
                if error is ranklink.StaleHandle and call is calls[1]:
                    # The signal must not come while a first call is still building its schedule.
                    call(group, buffer)
                if job.rank == 0 and error is ranklink.Timeout:
                    with raises(error):
                        call(group, buffer, timeout=0.02)
                elif job.rank == 0:
                    with raises(KeyboardInterrupt):
                        signal.setitimer(signal.ITIMER_REAL, delay)
                        call(group, buffer)
                job.barrier()
                with raises(error, "rank 0"):
                    group.recv(buffer, 1 - job.rank)
        check_default_channel(job)

    launch(rank)
