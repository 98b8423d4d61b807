"""`top` on a job that has ranks and a daemon of the release."""

from tests.compat.conftest import MIXED, Job
from tests.compat.release import PYTHONS
from tests.tools.daemons import free_port


def test_ranks_and_daemons_of_the_release_have_no_data(make_daemon, key_file, scratch):
    port = free_port()
    nodes = [make_daemon(f"--key-file={key_file}", listen=[f"127.0.0.{n}:{port}"]) for n in (2, 3)]
    nodes[1].command[0] = PYTHONS["old"]
    for node in [node.start(wait=False) for node in nodes]:
        node.wait_ready()
    job = Job(scratch, MIXED, nodes)
    try:
        job.wait_for_rounds(1)
        sample = nodes[0].report("top", nodes[0].status()["jobs"][0]["name"], "--seconds=0.2")
    finally:
        for rank in job.ranks:
            rank.kill()
            rank.communicate()
    assert [rank["state"] for rank in sample["ranks"]] == ["no_data", "running", *["no_data"] * 2]
    assert [rank["wait_share"] is None for rank in sample["ranks"]] == [True, False, True, True]
    assert sample["stragglers"] == []
