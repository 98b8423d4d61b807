"""Subgroups that end badly, between one of today's ranks and one of the release's."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.compat.release import PYTHONS
from tests.tools.patience import JOB_PATIENCE


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_default_channel_to_a_rank_of_the_release_outlives_them(daemon, transport):
    def start(rank, release):
        variables = {
            "RANK": str(rank),
            "WORLD_SIZE": "2",
            "RANKLINK_JOB": f"endings-{transport}",
            "RANKLINK_RUN_DIR": str(daemon.run_dir),
            "RANKLINK_TRANSPORT": transport,
        }
        command = [PYTHONS[release], "-P", Path(__file__).with_name("endings_rank.py")]
        process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        ranks = [start(0, "new"), start(1, "old")]
        said = [(rank.communicate(timeout=JOB_PATIENCE)[0], rank.returncode) for rank in ranks]
    assert said == [(b"None not_calling\n", 0), (b"left not_calling\n", 0)]
