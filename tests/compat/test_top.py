"""`top` on a job that has ranks and a daemon of the release."""

from tests.compat.job import MIXED


def test_ranks_and_daemons_of_the_release_have_no_data(start_mixed):
    job, nodes = start_mixed(MIXED, ["new", "old"])
    job.wait_for_rounds(1)
    sample = nodes[0].report("top", nodes[0].status()["jobs"][0]["name"], "--seconds=0.2")
    assert [rank["state"] for rank in sample["ranks"]] == ["no_data", "running", *["no_data"] * 2]
    assert [rank["wait_share"] is None for rank in sample["ranks"]] == [True, False, True, True]
    assert sample["stragglers"] == []
