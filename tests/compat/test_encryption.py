"""A rank or a daemon of the release cannot encrypt, and no job falls back to clear text for it."""

import os

import pytest

import ranklink
from tests.compat.release import PYTHONS
from tests.tools.daemons import free_port
from tests.tools.inside import raises
from tests.tools.ranks import each
from tests.tools.wheels import run

_OLD_RANK = """
import ranklink, sys
try:
    ranklink.init(rank=1, world_size=2, job=sys.argv[1], root=sys.argv[2], run_dir=sys.argv[3])
except ranklink.Unavailable as error:
    print(error)
"""


@pytest.fixture
def start_pair(make_daemon, key_file):
    def start(ages, *new_flags):
        port, nodes = free_port(), []
        for number, age in enumerate(ages):
            flags = f"--key-file={key_file}", *new_flags * (age == "new")
            nodes.append(make_daemon(*flags, listen=[f"127.0.0.{number + 2}:{port}"]))
            nodes[-1].command[0] = PYTHONS[age]
        return [node.wait_ready() for node in [node.start(wait=False) for node in nodes]]

    return start


def refused(*phrases):
    def rank():
        with raises(ranklink.Unavailable, "older release", *phrases):
            ranklink.init()

    return rank


def test_an_old_rank_fails_the_job_at_both_ranks(launch, nodes):
    job = launch.start(refused("rank 1 on node"), ranks=[0], on=nodes, RANKLINK_ENCRYPT=1)
    said = run(PYTHONS["old"], "-P", "-c", _OLD_RANK, job.name, nodes[0].address, nodes[1].run_dir)
    assert "must be encrypted" in said
    job.results()


def test_an_old_daemon_is_refused_in_each_place(start_pair, launch):
    old, new = start_pair(["old", "new"])
    launch(refused("the daemon of node"), 1, on=[old], RANKLINK_ENCRYPT=1)
    launch(refused("its root"), ranks=[1], on=[old, new], RANKLINK_ENCRYPT=1)
    job = launch.start(refused("rank 1 on node"), ranks=[0], on=[new, old], RANKLINK_ENCRYPT=1)
    launch(refused("rank 1 on node"), ranks=[1], on=[new, old], job=job.name)
    job.results()


def test_a_daemon_that_encrypts_links_to_no_old_one(start_pair, launch):
    def on_the_old_daemon():
        with raises(ranklink.Error, "has encrypt = true", "older release"):
            ranklink.init()

    old, new = start_pair(["old", "new"], "--encrypt")
    launch(refused("has encrypt = true"), ranks=[1], on=[old, new])
    launch(on_the_old_daemon, ranks=[1], on=[new, old])
    (row,) = new.report("status", "--peer", old.address)["nodes"]
    assert row["outcome"] == "cannot_encrypt"


def test_daemons_that_are_rolled_back_get_no_clear_channel(start_pair, launch, flags):
    def rank(group):
        group.barrier()
        flags.set(f"ready-{os.environ['RANK']}")
        flags.wait("rolled back")
        with raises(ranklink.Error) as caught:
            group.create_channel(1 - group.rank, "t")
        group.barrier()
        return "must be encrypted" in str(caught.error)

    nodes = start_pair(["new", "new"])
    job = launch.start(rank, on=nodes, RANKLINK_ENCRYPT=1)
    job.wait_for(flags, *each("ready", range(2)))
    for node in nodes:
        node.stop()
        node.command[0] = PYTHONS["old"]
        node.start()
    flags.set("rolled back")
    assert any(job.results())
