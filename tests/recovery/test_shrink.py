"""`shrink` and `agree`, with real daemons and ranks."""

import asyncio
import os
import signal
import threading
from contextlib import suppress
from unittest import mock

import numpy as np
import psutil
import pytest

import ranklink
import ranklink.aio
from tests.tools.daemons import eventually
from tests.tools.inside import die, exchange, raises
from tests.tools.ranks import KILLED, each


def total(group, value=1, count=1):
    values = np.full(count, value, np.int64)
    group.all_reduce(values)
    return int(values[-1])


def default_channels(group):
    return {peer: end.info.id for peer, end in group._member.channels.defaults.items()}


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_go_on_in_their_old_order_over_their_old_connections(nodes, launch, victim):
    def rank(group):
        old, others = group.rank, [r for r in range(4) if r not in (group.rank, victim)]
        region = group.register(np.array([old]), "mine")
        if old != victim:
            specs = [ranklink.ChannelSpec(peer, "kept", memory=[region]) for peer in others]
            channels = group.create_channels(specs)
        group.all_to_all(np.zeros(4), np.zeros(4))
        before = default_channels(group)
        assert group.agree(True)
        if old == victim:
            die()
        with raises(ranklink.PeerLost, cause="died", ranks=[victim]):
            total(group, count=1 << 18)
        new = group.shrink()
        assert (new.size, new.lost, new.name) == (3, [victim], group.name)
        assert ranklink.get_group(group.name) is new
        assert total(new, old, 1 << 18) == 6 - victim
        assert all(default_channels(new)[peer] == before[peer] for peer in others)
        for channel, peer in zip(channels, others, strict=True):
            channel.get(got := np.zeros(1, np.int64), channel.remote("mine"))
            assert got[0] == peer
            again = new.create_channel(peer - (peer > victim), "kept")
            assert (again.id, again.reused) == (channel.id, True)
        for call in (group.barrier, group.shrink, lambda: group.send(b"x", (old + 1) % 4)):
            with raises(ranklink.StaleHandle):
                call()
        group.close()
        new.barrier()
        return new.rank

    expected = [0, 1, 2]
    expected.insert(victim, KILLED)
    assert launch(rank, 4, on=nodes) == expected


def test_no_message_of_the_old_group_appears_in_the_new(nodes, launch):
    def rank(group):
        peer, inbox = 1 - group.rank, np.zeros(1, np.int64)
        for number in range(3):
            sub = group.new_group([0, 1], "sub")
            works = [group.irecv(np.zeros(1), tag=9), group.isend(np.zeros(1 << 20), peer, tag=8)]
            for each_group in (group, sub):
                sending = each_group.isend(np.array([number]), peer)
                each_group.recv(inbox, peer)
                assert inbox[0] == number
                sending.wait()
                each_group.send(np.array([-1]), peer)
            assert group.agree(True)
            group = group.shrink()
            assert (group.size, group.lost) == (2, [])
            for call in (*(work.wait for work in works), sub.barrier):
                with pytest.raises((ranklink.StaleHandle, ranklink.PeerLost)):
                    call()

    launch(rank, 2, on=nodes)


def test_a_rank_that_waits_for_a_survivor_is_called_to_the_shrink(launch):
    def rank(group):
        if group.rank == 2:
            die()
        with raises(ranklink.PeerLost, cause="died", ranks=[2]):
            group.recv(bytearray(1), 2 if group.rank == 0 else 0)
        return total(group.shrink())

    assert launch(rank, 3) == [2, 2, KILLED]


def test_errors_use_the_newest_groups_numbers(nodes, launch):
    def rank(group):
        job_rank = group.rank
        for victim, number in ((1, 1), (3, 2)):
            group.agree(True)
            if job_rank == victim:
                die()
            with raises(ranklink.PeerLost, f"rank {victim} (node", cause="died", ranks=[number]):
                group.barrier()
            group = group.shrink()
            assert group.lost == [number]
        return group.rank, total(group, job_rank)

    assert launch(rank, 4, on=nodes) == [(0, 2), KILLED, (1, 2), KILLED]


def test_survivors_get_one_answer_when_more_die_meanwhile(start_nodes, launch):
    def rank(group):
        job_rank, seen = group.rank, []
        group.barrier()
        if job_rank in (0, 1, 4):
            threading.Timer(0.02 + 0.01 * job_rank, die).start()
        while group.size > 3:
            seen.append(group.agree(job_rank != 1))
            group = group.shrink()
            seen.append((group.size, group.lost))
        return seen, total(group, job_rank)

    results = launch(rank, 6, on=start_nodes(3))
    assert results[2] == results[3] == results[5]
    assert results[2][1] == 10


def test_agree_is_the_and_of_the_survivors_flags(nodes, launch):
    def rank(group):
        answers = [group.agree(True), group.agree(group.rank != 3), group.agree(np.True_)]
        if group.rank == 3:
            die()
        with raises(ranklink.PeerLost):
            group.barrier()
        answers.append(group.agree(True))
        # Rank 0 has met a failure that the others have not.
        if group.rank:
            answers.append(group.agree(True))
        return answers, total(group.shrink())

    mine = [True, False, True, True]
    assert launch(rank, 4, on=nodes) == [(mine, 3), *[([*mine, False], 3)] * 2, KILLED]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_frozen_rank_is_excluded_and_fenced(launch, flags, transport):
    def rank(group):
        inbox = np.zeros(8, np.int64)
        regions = [group.register(inbox, "registered"), group.allocate(64, "allocated")]
        if group.rank != 1:
            channel = group.create_channel(2 - group.rank, "t", memory=regions)
            remotes = [channel.remote(region.name) for region in regions]
            for remote in remotes:
                channel.put(np.zeros(8, np.int64), remote)
        total(group)
        flags.meet("reduced", group.rank, range(3))
        if group.rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
            for remote in remotes:
                with pytest.raises(ranklink.Error):
                    channel.put(np.ones(8, np.int64), remote, notify=0)
            for call in (lambda: group.agree(True), group.barrier, group.shrink):
                with raises(ranklink.StaleHandle):
                    call()
            flags.set("tried")
            return None
        flags.wait("frozen")
        with raises(ranklink.Timeout, cause="frozen", ranks=[2]):
            group.barrier(timeout=0.5)
        with raises(ranklink.Timeout, cause="frozen", ranks=[2]) as caught:
            group.shrink(timeout=0.3)
        flags.meet("gave up", group.rank, (0, 1))
        new = group.shrink(exclude=caught.error.ranks)
        assert (new.lost, total(new)) == ([2], 2)
        flags.set(f"shrunk-{new.rank}")
        flags.wait("tried")
        assert not inbox.any()
        assert not regions[1].array(np.int64).any()
        if group.rank == 0:
            with raises(ranklink.PeerLost, cause="excluded"):
                channel.wait(0)
        return total(new)

    job = launch.start(rank, 3, RANKLINK_TRANSPORT=transport)
    eventually(lambda: psutil.Process(job.ranks[2].pid).status() == psutil.STATUS_STOPPED)
    flags.set("frozen")
    job.wait_for(flags, *each("shrunk", (0, 1)))
    os.kill(job.ranks[2].pid, signal.SIGCONT)
    assert job.results() == [2, 2, None]


@pytest.mark.parametrize("kind", ["register", "allocate"])
def test_a_rank_that_froze_in_the_middle_of_a_put_is_fenced(launch, flags, kind):
    nbytes = 32 << 20

    def interrupt(_excluded):
        raise KeyboardInterrupt

    def rank(group):
        memory = np.zeros(nbytes, np.uint8) if kind == "register" else nbytes
        region = getattr(group, kind)(memory, "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        if group.rank == 1:
            ones, remote = np.ones(nbytes, np.uint8), channel.remote("r")
            with pytest.raises(ranklink.Error):  # noqa: PT012
                while True:
                    channel.put(ones, remote)
            flags.set("stopped")
            return None
        inbox = region.array(np.uint8)
        eventually(lambda: inbox[-1])
        flags.meet("freeze", 0, (0, "test"))
        # Ctrl-C comes between the decision and the fence.
        with (
            mock.patch.object(group._member.dead_peers, "fence", interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            group.shrink(exclude=[1])
        group.shrink(exclude=[1])
        inbox[:] = 0
        flags.set("shrunk")
        flags.wait("stopped")
        return np.count_nonzero(inbox)

    job = launch.start(rank, 2)
    job.wait_for(flags, "freeze-0")
    os.kill(job.ranks[1].pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(job.ranks[1].pid).status() == psutil.STATUS_STOPPED)
    flags.set("freeze-test")
    job.wait_for(flags, "shrunk")
    os.kill(job.ranks[1].pid, signal.SIGCONT)
    assert job.results() == [0, None]


def test_a_group_that_a_mismatch_broke_works_again(nodes, launch):
    def rank(group):
        for _ in range(2):
            with raises(ranklink.Mismatch):
                total(group, count=1 + group.rank)
            group = group.shrink()
            group.all_to_all(got := np.zeros(3), np.full(3, group.rank, float))
            assert got.tolist() == [0, 1, 2]
            group.agree(True)
        sending = group.isend(b"x", (group.rank + 1) % 3)
        assert group.recv(bytearray(1)) == (group.rank - 1) % 3
        sending.wait()

    launch(rank, 3, on=nodes)


@pytest.mark.parametrize("restarted", [0, 1])
def test_a_daemon_may_restart_half_way_and_afterwards(start_nodes, launch, flags, restarted):
    def rank(group):
        job_rank = group.rank
        group.barrier()
        if job_rank == 1:
            die()
        flags.set(f"calling-{job_rank}")
        if job_rank == 3:
            flags.wait("stopped")
        group = group.shrink()
        flags.set(f"shrunk-{job_rank}")
        flags.wait("restarted")
        if job_rank != 2:
            exchange(group.create_channel(2 - group.rank, "after"))
        return group.lost, group.agree(True), total(group.shrink())

    nodes = start_nodes(2)
    job = launch.start(rank, 4, on=nodes)
    for stage, flag in (("calling", "stopped"), ("shrunk", "restarted")):
        job.wait_for(flags, *each(stage, (0, 2, 3)))
        nodes[restarted].stop(signal.SIGKILL)
        flags.set(flag)
        nodes[restarted].start()
    assert job.results() == [([1], True, 3), KILLED, ([1], True, 3), ([1], True, 3)]


def test_the_job_outlives_its_roots_whole_node(start_nodes, launch, flags):
    def rank(group):
        job_rank = group.rank
        total(group)
        flags.set(f"ready-{job_rank}")
        flags.wait("lost")
        group = group.shrink()
        assert (group.lost, total(group)) == ([0, 1], 4)
        group.agree(True)
        if job_rank == 5:
            die()
        # With no channel to it, only the new root can bring the news.
        eventually(lambda: 5 in group._member.job.gone)
        return total(group.shrink())

    nodes = start_nodes(3, "--node-timeout=1")
    job = launch.start(rank, 6, on=nodes)
    job.wait_for(flags, *each("ready", range(6)))
    nodes[0].stop(signal.SIGKILL)
    for victim in job.ranks[:2]:
        victim.kill()
    flags.set("lost")
    assert job.results() == [KILLED, KILLED, 3, 3, 3, KILLED]


def test_a_shrink_that_times_out_names_the_rank_and_can_be_repeated(nodes, launch, flags):
    def rank(group):
        if group.rank == 0:
            with raises(ranklink.Timeout, cause="not_calling", ranks=[1]):
                group.shrink(timeout=0.3)
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(KeyboardInterrupt):
                group.shrink()
            flags.set("gave up")
        flags.wait("gave up")
        return total(group.shrink())

    assert launch(rank, 2, on=nodes) == [2, 2]


def test_bad_arguments_leave_the_group_whole(launch):
    def rank(group):
        with raises(ranklink.InvalidArgument, "exclude[0] is 2", "0 to 1"):
            group.shrink([2])
        with raises(ranklink.InvalidArgument, "exclude is 1", "a list"):
            group.shrink(1)
        with raises(ranklink.InvalidArgument, "timeout"):
            group.shrink(timeout=-1)
        for flag in ("yes", None, np.ones(2)):
            with raises(ranklink.InvalidArgument, "flag", "True or False"):
                group.agree(flag)
        sub = group.new_group([0, 1])
        for call in (sub.shrink, sub.recover, lambda: sub.agree(True)):
            with raises(ranklink.InvalidArgument, "is a subgroup"):
                call()
        return total(group)

    assert launch(rank, 2) == [2, 2]


def test_asyncio_programs_can_shrink(launch):
    async def main():
        async with ranklink.aio.init() as group:
            if group.rank == 0:
                die()
            with suppress(ranklink.PeerLost):
                await group.barrier()
            assert await group.agree(True)
            new = await group.shrink()
            await new.all_reduce(values := np.ones(1))
        with raises(ranklink.StaleHandle):
            await new.barrier()
        return new.lost, values[0]

    assert launch(lambda: asyncio.run(main()), 3) == [KILLED, ([0], 2), ([0], 2)]
