"""Ranks and daemons of the release, beside today's."""

import pytest

from tests.compat.job import MIXED
from tests.compat.release import PYTHONS
from tests.tools.wheels import run


@pytest.mark.parametrize(
    ("ranks", "daemons"),
    [
        (["old"] * 4, ["new", "new"]),
        (["new"] * 4, ["old", "old"]),
        (MIXED, ["new", "old"]),
        pytest.param(MIXED, ["old", "new"], marks=pytest.mark.soak),
    ],
    ids="-".join,
)
def test_a_job_runs_to_its_end(start_mixed, ranks, daemons):
    job, _ = start_mixed(ranks, daemons)
    job.wait_for_rounds(2)
    assert job.finish() == ["shm tcp"] * 4


def test_a_node_with_ranks_of_both_releases_does_without_a_segment(start_mixed):
    job, _ = start_mixed(["new", "new", "old", "new"], ["new"])
    job.wait_for_rounds(3)
    assert job.finish() == ["shm shm"] * 4


@pytest.mark.parametrize("victim", [0, 1], ids=MIXED[:2])
def test_both_releases_name_a_rank_that_dies(start_mixed, victim):
    job, _ = start_mixed(MIXED, ["old", "new"])
    job.wait_for_rounds(1)
    job.ranks[victim].kill()
    words = job.last_words()
    del words[victim]
    assert words == [f"died {victim}"] * 3


def test_daemons_are_upgraded_and_rolled_back_under_a_running_job(start_mixed):
    job, nodes = start_mixed(MIXED, ["old", "old"])
    job.wait_for_rounds(1)
    for release in ("new", "old"):
        for node in nodes:
            node.stop()
            node.command[0] = PYTHONS[release]
            node.start()
            # The first of them may have begun before the restart.
            job.wait_for_rounds(2)
    assert job.finish() == ["shm tcp"] * 4


@pytest.mark.parametrize("commands", PYTHONS)
def test_commands_of_one_release_report_on_a_daemon_of_the_other(start_mixed, commands):
    (other,) = PYTHONS.keys() - {commands}
    job, (node, _) = start_mixed([other] * 4, [other] * 2)
    job.wait_for_rounds(1)
    command = [PYTHONS[commands], "-m", "ranklink", "--run-dir", node.run_dir]
    assert "default" in run(*command, "status")
    assert "kept" in run(*command, "channels")
    assert "healthy" in run(*command, "health")
    assert job.finish() == ["shm tcp"] * 4
