"""Errors on every path, time-outs, exits and forks."""

import os
import pickle
import signal
import threading
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ranklink.torch
from tests.library.torch.versions import since
from tests.tools.inside import die, raises
from tests.tools.ranks import KILLED


@pytest.mark.parametrize("path", ["blocking", "work", "future", "ddp", "recv"])
def test_a_death_is_named_on_each_path(spawn, nodes, path):
    def rank(rank):
        model, value = DistributedDataParallel(torch.nn.Linear(4, 4)), torch.ones(4)
        loss = model(value).sum()
        dist.barrier()
        if rank == 2:
            die()
        with raises(RuntimeError, "rank 2 (node node1", "has died") as caught:
            {
                "blocking": lambda: dist.all_reduce(value),
                "work": lambda: dist.all_reduce(value, async_op=True).wait(),
                "future": lambda: dist.all_reduce(value, async_op=True).get_future().wait(),
                "ddp": loss.backward,
                "recv": lambda: dist.recv(value),
            }[path]()
        if path not in ("future", "ddp"):
            error = pickle.loads(pickle.dumps(caught.error))
            assert (type(error), error.ranks) == (ranklink.PeerLost, [2])

    assert spawn(rank, 3, on=nodes, teardown=path == "ddp") == [None, None, KILLED]


def test_a_mismatch_reaches_work_s_every_method(spawn):
    def rank(rank):
        work = dist.all_reduce(torch.ones(rank + 1), async_op=True)
        with raises(ranklink.Mismatch, "count differs"):
            work.wait()
        return work.is_completed(), work.is_success(), work.exception().ranks

    assert spawn(rank) == [(True, False, [0, 1])] * 2


def test_init_waits_for_a_late_rank_0_whatever_our_own_variable_says(start):
    def rank(rank, init):
        time.sleep(3 * (rank == 0))
        init(seconds=5)
        dist.barrier()

    start(rank, RANKLINK_TIMEOUT=1).results()


def test_init_gives_up_at_pytorch_s_time_out_and_names_rank_0(start, flags):
    def rank(rank, init):
        if rank == 0:
            return flags.wait("failed")
        started = time.monotonic()
        with raises(ranklink.Timeout, "rank 0", cause="never_joined", ranks=[0]):
            init(seconds=5)
        flags.set("failed")
        return time.monotonic() - started

    assert 5 <= start(rank).results()[1] < 8


@pytest.mark.parametrize("path", ["blocking", "future", "recv"])
def test_a_subgroup_s_time_out_names_the_absent_rank(spawn, flags, path):
    def rank(rank):
        pair = dist.new_group([0, 1], timeout=timedelta(seconds=0.5))
        dist.barrier()
        if rank == 0:
            value = torch.ones(1)
            with raises(RuntimeError, "timed out after 0.5", "rank 1", "matching call"):
                {
                    "blocking": lambda: dist.barrier(pair),
                    "future": lambda: pair.allreduce(value).get_future().wait(),
                    "recv": lambda: dist.recv(value, 1, pair),
                }[path]()
            flags.set("failed")
        flags.wait("failed")
        dist.barrier()

    spawn(rank)


def test_ctrl_c_after_the_arrival_leaves_the_message_for_the_next_recv(spawn, flags):
    def interrupt(*_):
        flags.set("interrupted")
        # This comes after the messages, on the same channel.
        ranklink.torch.group().recv(bytearray(1), 0, tag=1)
        raise KeyboardInterrupt

    def rank(rank):
        dist.barrier()
        if rank == 0:
            flags.wait("interrupted")
            for number in (1, 2, 3):
                dist.send(torch.tensor(number), 1)
            ranklink.torch.group().send(b"x", 1, tag=1)
            return dist.barrier()
        inbox = torch.tensor(0)
        signal.signal(signal.SIGINT, interrupt)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with raises(KeyboardInterrupt):
            dist.recv(inbox, 0)
        received = [dist.recv(inbox, 0) or inbox.item() for _ in range(2)]
        dist.barrier()
        return received

    assert spawn(rank)[1] == [1, 2]


@since(2, 7)
def test_abort_ends_waits_here_and_at_the_peers(spawn, flags):
    def rank(rank):
        dist.barrier()
        waiting = dist.irecv(torch.ones(1), 1 - rank).get_future()
        flags.meet("waiting", rank, range(2))
        if rank == 0:
            dist.distributed_c10d._abort_process_group()
        with raises(RuntimeError, "was aborted" if rank else "closed"):
            waiting.wait()

    spawn(rank, teardown=True)


def test_a_process_exits_cleanly_with_work_in_flight(spawn):
    def rank(rank):
        dist.irecv(torch.ones(1), 1 - rank).get_future()
        for _ in range(5):
            dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda _: None)

    spawn(rank, teardown=True)


def in_a_worker(function, *arguments):
    """As torch.multiprocessing.spawn runs it, but forked."""
    torch.multiprocessing.start_processes(lambda _: function(*arguments), start_method="fork")


def test_exiting_finishes_sends(spawn, flags):
    def rank(rank):
        if rank == 0:
            dist.isend(torch.ones(1 << 20), 1)
            return flags.set("exiting")
        flags.wait("exiting")
        time.sleep(0.2)
        dist.recv(inbox := torch.zeros(1 << 20), 0)
        return inbox.min().item()

    assert spawn(rank, teardown=True) == [None, 1]


@pytest.mark.parametrize("is_worker", [False, True])
def test_exiting_finishes_collectives_that_are_behind_a_callback(start, flags, is_worker):
    def rank(rank, init):
        in_a_worker(train, rank, init) if is_worker else train(rank, init)

    def train(rank, init):
        init()
        if rank:
            flags.wait("exiting")
        dist.barrier(async_op=True).get_future().then(lambda _: time.sleep(0.2))
        dist.all_reduce(value := torch.ones(1), async_op=rank == 0)
        flags.set("exiting")
        assert rank == 0 or value == 2

    start(rank).results()


@pytest.mark.parametrize("way", ["uncaught", "finally", "ctrl-c", "worker"])
def test_a_failing_rank_does_not_wait_for_its_pending_work(start, way):
    def rank(rank, init):
        in_a_worker(train, rank, init) if way == "worker" else train(rank, init)

    def train(rank, init):
        init(seconds=600)
        dist.barrier()
        if rank:
            with raises(ranklink.PeerLost, f"has left the job after {kind}", ranks=[0]):
                dist.recv(torch.ones(1), 0, tag=1)
            return
        dist.isend(torch.ones(1 << 22), 1)
        for _ in range(2):
            dist.all_reduce(torch.ones(1), async_op=True).get_future()
        try:
            if way == "ctrl-c":
                signal.signal(signal.SIGINT, signal.default_int_handler)
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                dist.recv(torch.ones(1), 1)
            raise ValueError("bad batch")
        finally:
            if way == "finally":
                dist.destroy_process_group()

    kind = "KeyboardInterrupt" if way == "ctrl-c" else "ValueError"
    failing, other = start(rank).ranks
    assert other.outcome() == (True, None)
    assert failing.process.wait(60) in (1, -signal.SIGINT)
    assert kind in failing.output().strip().splitlines()[-1]


def test_a_collective_behind_a_future_keeps_its_time_out(spawn, flags):
    def rank(rank):
        dist.barrier()
        if rank == 0:
            first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
            second = dist.all_reduce(torch.ones(1), async_op=True)
            with raises(ranklink.Timeout, "behind one that waits", ranks=[1]):
                second.wait(timedelta(seconds=0.2))
            assert (first.done(), second.is_completed()) == (False, False)
            dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
            with raises(ranklink.Timeout, "timed out after", ranks=[1]):
                dist.barrier()
            with raises(ranklink.Timeout, ranks=[1]):
                second.wait()
            flags.set("failed")
        flags.wait("failed")

    spawn(rank)


@pytest.mark.timeout(600)
def test_forked_data_loaders_disturb_nothing_and_hide_no_death(start, flags, repeats):
    epochs = repeats(10, 200)

    def rank(rank, init):
        warnings.filterwarnings("ignore", "This DataLoader will create")
        init()
        channel = ranklink.torch.group().create_channel(1 - rank, "t")
        loader = torch.utils.data.DataLoader(range(8), num_workers=4)
        for _ in range(epochs):
            busy = dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future()
            for batch in loader:
                expected = 2 * batch.item()
                dist.all_reduce(batch)
                assert batch == expected
            assert busy.wait()[0].min() == 2
            channel.notify(0)
            channel.wait(0)
        dist.barrier()
        if rank == 1:
            if os.fork() == 0:
                flags.wait("heard")
                os._exit(0)
            die()
        with raises(ranklink.PeerLost, cause="died", ranks=[1]):
            dist.barrier()
        flags.set("heard")

    assert start(rank).results(patience=600) == [None, KILLED]
