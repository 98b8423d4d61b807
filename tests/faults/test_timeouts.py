"""Each time-out says why, and who is at fault. A dropped link is in tests/system."""

import os
import signal

import ranklink
from tests.tools.daemons import eventually
from tests.tools.inside import exchange, freeze, raises, thaw
from tests.tools.ranks import each

OTHERS = (0, 1, 3)
DEADLINE = 3


def test_a_rank_that_was_never_started(nodes, launch, flags):
    def rank():
        flags.meet("started", os.environ["RANK"], OTHERS)
        with raises(ranklink.Timeout, "rank 2", "never joined", cause="never_joined", ranks=[2]):
            ranklink.init(timeout=DEADLINE)

    launch(rank, 4, ranks=OTHERS, on=nodes)


def test_a_rank_that_has_exited(nodes, launch):
    def rank(group):
        if group.rank != 2:
            with raises(ranklink.PeerLost, "rank 2", cause="left", ranks=[2], node="node1"):
                group.barrier(timeout=DEADLINE)

    launch(rank, 4, on=nodes)


def test_a_rank_that_is_alive_but_not_calling(nodes, launch, flags):
    def rank(group):
        flags.meet("joined", group.rank, range(4))
        if group.rank != 2:
            with raises(ranklink.Timeout, "rank 2", cause="not_calling", ranks=[2], node="node1"):
                group.barrier(timeout=DEADLINE)
        flags.meet("done", group.rank, range(4))

    launch(rank, 4, on=nodes)


def test_a_rank_whose_daemon_is_down(start_nodes, launch, flags):
    def rank(group):
        flags.set(f"joined-{group.rank}")
        flags.wait("down")
        if group.rank != 2:
            fields = {"cause": "daemon_down", "ranks": [2], "node": "node1"}
            with raises(ranklink.Timeout, "rank 2", **fields):
                group.create_channel(2, "t", timeout=0.3)
            with raises(ranklink.Timeout, "rank 2", **fields):
                group.barrier(timeout=DEADLINE)
        else:
            with raises(ranklink.Timeout, "the daemon in", cause="daemon_down"):
                group.create_channel(0, "t", timeout=0.3)
        flags.set(f"done-{group.rank}")
        flags.wait("up")

    root, other = start_nodes(2)
    job = launch.start(rank, 4, on=[root, root, other, root])
    job.wait_for(flags, *each("joined", range(4)))
    other.stop(signal.SIGKILL)
    flags.set("down")
    job.wait_for(flags, *each("done", range(4)))
    other.start()
    flags.set("up")
    job.results()


def test_a_slow_peer_shows_in_status_and_a_retry_pairs_with_it(nodes, launch, flags):
    def rank(group):
        if group.rank == 0:
            with raises(ranklink.Timeout, cause="not_calling", ranks=[1], node="node1"):
                group.create_channel(1, "t", timeout=0.3)
            flags.set("timed-out")
            channel = group.create_channel(1, "t", timeout=50)
        else:
            flags.wait("seen")
            channel = group.create_channel(0, "t", timeout=20)
        exchange(channel)
        return channel.id, channel.reused

    job = launch.start(rank, on=nodes)
    job.wait_for(flags, "timed-out")
    eventually(lambda: "rank 1 is alive, has not asked yet" in str(nodes[0].status()))
    flags.set("seen")
    first, second = job.results()
    assert first == second == (first[0], False)


def test_time_outs_follow_the_chain_of_waits_to_its_end(nodes, launch, flags):
    def silent(group):
        if group.rank != 0:
            return
        phrases = f"rank 0 of job {group.name!r}", "recv from rank 3 with tag 7", "node node1"
        fields = {"job": group.name, "group": group.name, "rank": 0, "peer": 3, "tag": 7}
        fields |= {"peer_node": "node1", "operation": "recv", "cause": "not_calling", "ranks": [3]}
        with raises(ranklink.Timeout, *phrases, **fields) as caught:
            group.recv(bytearray(1), 3, tag=7, timeout=0.3)
        assert caught.error.waited >= 0.3
        assert f"after {caught.error.waited:.1f} s" in str(caught.error)

    def chain(group, cause):
        """0 waits for 2, which waits for 1, which waits for 3."""
        inbox = bytearray(1)
        if group.rank == 0:
            links = "rank 2 waits for rank 1 in recv (tag 5)", "rank 1 waits for rank 3"
            with raises(ranklink.Timeout, *links, cause=cause, ranks=[3], node="node1"):
                group.recv(inbox, 2, tag=5, timeout=1)
            flags.set(f"blamed-{cause}")
            group.recv(inbox, 2, tag=5)
            assert inbox == b"x"
        elif group.rank == 3:
            flags.wait(f"blamed-{cause}")
            group.send(b"x", 1, tag=5)
        else:
            source, target = {1: (3, 2), 2: (1, 0)}[group.rank]
            group.recv(inbox, source, tag=5)
            group.send(inbox, target, tag=5)

    def deadlock(group):
        if group.rank == 3:
            return
        with raises(ranklink.Timeout, "deadlock", cause="deadlock") as caught:
            group.recv(bytearray(1), (group.rank + 1) % 3, tag=9, timeout=1)
        assert caught.error.ranks == [(group.rank + step) % 3 for step in (1, 2, 3)]
        for waiter in range(3):
            assert f"rank {waiter} waits for rank {(waiter + 1) % 3}" in str(caught.error)

    def rank(group):
        group.barrier()
        silent(group)
        flags.meet("silent", group.rank, range(4))
        chain(group, "not_calling")
        flags.set(f"chain-{group.rank}")
        flags.wait("frozen")
        chain(group, "frozen")
        flags.meet("thawed", group.rank, range(4))
        deadlock(group)
        flags.meet("done", group.rank, range(4))

    job = launch.start(rank, 4, on=nodes)
    job.wait_for(flags, *each("chain", range(4)))
    freeze(job.ranks[3].pid)
    flags.set("frozen")
    job.wait_for(flags, "blamed-frozen")
    thaw(job.ranks[3].pid)
    job.results()


def test_requests_that_differ_are_both_shown(nodes, launch, flags):
    differences = [
        ({"tag": "left"}, {"tag": "right"}, ("'left'", "'right'")),
        ({"tag": "t"}, {"tag": "t", "engine": "cpu_ts"}, ("engine cpu,", "engine cpu_ts")),
        ({"tag": "t", "reuse_index": 4}, {"tag": "t", "reuse_index": 5}, ("index 4", "index 5")),
    ]

    def rank(group):
        for number, (*requests, phrases) in enumerate(differences):
            flags.meet(number, group.rank, range(2))
            with raises(ranklink.Timeout, *phrases, cause="deadlock"):
                group.create_channel(1 - group.rank, **requests[group.rank], timeout=0.6)
        flags.meet("explained", group.rank, range(2))
        exchange(group.create_channel(1 - group.rank, "t"))

    launch(rank, on=nodes)
