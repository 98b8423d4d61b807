"""`recover` and `init(replace=True)`, with real daemons and ranks."""

import os
import signal

import numpy as np
import pytest

import ranklink
from tests.tools.daemons import eventually
from tests.tools.inside import die, exchange, raises
from tests.tools.patience import PATIENCE
from tests.tools.ranks import KILLED, each


def ranks_heard(group):
    group.all_to_all(heard := np.zeros(group.size), np.full(group.size, group.rank, float))
    return heard.tolist()


def start_replacement(launch, job, function, size, rank, on, root, **variables):
    variables = {"RANKLINK_REPLACE": 1, "RANKLINK_ROOT": root.address} | variables
    return launch.start(function, size, ranks=[rank], on=[on], job=job.name, **variables)


@pytest.mark.parametrize(("victim", "home"), [(0, 0), (0, 2), (3, 0), (3, 2)])
def test_a_replacement_takes_the_lost_number_on_any_node(start_nodes, launch, victim, home):
    def rank(group):
        region = group.register(np.array([os.getpid()]), "pid")
        peer = group.rank ^ 1
        if not group.lost:
            old = group.create_channel(peer, "t", memory=[region])
            ranks_heard(group)
            group.agree(True)
            if group.rank == victim:
                die()
            with raises(ranklink.PeerLost, ranks=[victim]):
                group.barrier()
            group = group.recover()
        assert (group.size, group.lost, ranks_heard(group)) == (4, [victim], [0, 1, 2, 3])
        channel = group.create_channel(peer, "t", memory=[region])
        assert channel.reused == (victim not in (group.rank, peer))
        if peer == victim:
            with raises(ranklink.PeerLost):
                old.send(b"x")
        channel.get(pid := np.zeros(1, np.int64), channel.remote("pid"))
        group.barrier()
        return pid[0]

    nodes = start_nodes(3)
    job = launch.start(rank, 4, on=nodes[:2])
    spare = start_replacement(launch, job, rank, 4, victim, nodes[home], nodes[0])
    results = job.results()
    assert results[victim] == KILLED
    assert results[victim ^ 1] == spare.ranks[0].pid
    assert spare.results() == [job.ranks[victim ^ 1].pid]


def test_a_job_can_shrink_for_now_and_grow_back_later(nodes, launch, flags):
    def rank(group):
        if not group.lost:
            group.agree(True)
            if group.rank == 1:
                die()
            with raises(ranklink.Timeout, "no replacement", cause="never_joined", ranks=[1]):
                group.recover(timeout=0.2 + 0.2 * group.rank)
            small = group.shrink()
            assert ranks_heard(small) == [0, 1]
            assert small.recover().size == 2
            flags.set(f"shrunk-{group.rank}")
            group = group.recover()
            with raises(ranklink.StaleHandle):
                small.recover()
        return group.lost, ranks_heard(group)

    job = launch.start(rank, 3, on=nodes)
    job.wait_for(flags, *each("shrunk", (0, 2)))
    spare = start_replacement(launch, job, rank, 3, 1, nodes[1], nodes[0])
    whole = [1], [0, 1, 2]
    assert job.results() + spare.results() == [whole, KILLED, whole, whole]


def test_a_replacement_is_replaced_in_turn_across_a_restart(start_nodes, launch, flags):
    def rank(group):
        life = int(os.environ.get("TEST_LIFE", "0"))
        while True:
            assert ranks_heard(group) == [0, 1]
            exchange(group.create_channel(1 - group.rank, "t"))
            group.agree(True)
            if life == 3:
                return group.lost
            flags.meet(f"life{life}", group.rank, (0, 1, "test"))
            if group.rank == 1:
                die()
            with raises(ranklink.PeerLost, cause="died", ranks=[1]):
                group.recv(bytearray(1), 1)
            group, life = group.recover(), life + 1

    nodes = start_nodes(2)
    jobs = [launch.start(rank, 2, on=nodes)]
    for life in range(3):
        jobs[-1].wait_for(flags, *each(f"life{life}", (0, 1)))
        if life:
            nodes[life - 1].stop(signal.SIGKILL)
            nodes[life - 1].start()
        flags.set(f"life{life}-test")
        jobs.append(
            start_replacement(launch, jobs[0], rank, 2, 1, *nodes[::-1], TEST_LIFE=life + 1)
        )
    assert [job.results() for job in jobs] == [[[1], KILLED], [KILLED], [KILLED], [[1]]]


def test_the_end_of_an_excluded_process_does_not_harm_its_replacement(daemon, launch, flags):
    def rank(group):
        if not group.lost:
            if group.rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            group.shrink(exclude=[1])
            group = group.recover()
        ranklink.init(job=f"{group.name}-{group.rank}", rank=0, world_size=1).close()
        flags.meet("recovered", group.rank, (0, 1, "test"))
        return group.agree(True), ranks_heard(group)

    job = launch.start(rank, 2)
    spare = launch.start(rank, 2, ranks=[1], job=job.name, RANKLINK_REPLACE=" Yes")
    job.wait_for(flags, *each("recovered", (0, 1)))
    job.ranks[1].kill()
    flags.set("recovered-test")
    assert job.results() + spare.results() == [(True, [0, 1]), KILLED, (True, [0, 1])]


def test_replacements_are_refused_once_the_job_has_ended(daemon, launch, flags):
    def spare():
        with raises(ranklink.StaleHandle, "has ended", "rank 0 needs no replacement"):
            ranklink.init(replace=True)

    def rank(group):
        flags.meet("spare", 0, (0, "test"))

    job = launch.start(rank, 1)
    job.wait_for(flags, "spare-0")
    early = launch.start(spare, 1, job=job.name)
    eventually(lambda: daemon.held() == {0: ("joining", 0)})
    flags.set("spare-test")
    assert job.results() + early.results() + launch(spare, 1, job=job.name) == [None] * 3


def test_a_replacement_that_is_not_taken_in_is_told_why(launch, flags):
    def rank(group):
        if group.rank == 2:
            die()
        if group.rank == 0:
            with raises(ranklink.PeerLost):
                group.recv(bytearray(1), 2)
            options = {"replace": True, "timeout": 0.1}
            with raises(ranklink.Timeout, "is still in job", ranks=[1]):
                ranklink.init(rank=1, **options)
            with raises(ranklink.Timeout, "every survivor must call recover"):
                ranklink.init(rank=2, **options)
            with raises(ranklink.Mismatch, "the job has 3", "has 4"):
                ranklink.init(rank=2, world_size=4, **options)
            for stranger in ({"job": "other"}, {"secret": "other"}):
                with raises(ranklink.Timeout, "there is no job", cause="never_joined"):
                    ranklink.init(rank=2, **options, **stranger)
            with raises(ranklink.InvalidArgument, "replace is 'no'", "True or False"):
                ranklink.init(replace="no")
            os.environ["RANKLINK_REPLACE"] = "maybe"
            with raises(ranklink.InvalidArgument, "RANKLINK_REPLACE is 'maybe'"):
                ranklink.init()
            flags.set("tried")
        flags.wait("tried")

    assert launch(rank, 3) == [None, None, KILLED]


def test_the_variable_is_not_about_a_job_that_a_replacement_joins_later(launch):
    def rank():
        with ranklink.init() as group:
            if not group.lost:
                group.agree(True)
                if group.rank == 1:
                    die()
                group.recover()
        with ranklink.init(job=f"{group.name}-next", timeout=PATIENCE) as later:
            return later.lost, ranks_heard(later)

    job = launch.start(rank, 2)
    spare = launch.start(rank, 2, ranks=[1], job=job.name, RANKLINK_REPLACE=1)
    assert job.results() + spare.results() == [([], [0, 1]), KILLED, ([], [0, 1])]
