"""The release has no recovery. A job that has a part of it is told so, and nothing hangs."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.compat.release import PYTHONS
from tests.tools.daemons import free_port
from tests.tools.patience import JOB_PATIENCE


@pytest.mark.parametrize(
    ("last_rank", "last_daemon", "expected"),
    [("old", "new", ["Timeout [1]", "waiting"]), ("new", "old", ["Timeout [1]", "Unavailable []"])],
    ids=["rank", "daemon"],
)
def test_shrink_with_an_old(make_daemon, key_file, last_rank, last_daemon, expected):
    port, key = free_port(), f"--key-file={key_file}"
    nodes = [make_daemon(key, listen=[f"127.0.0.{host}:{port}"]) for host in (2, 3)]
    nodes[1].command[0] = PYTHONS[last_daemon]
    for node in nodes:
        node.start(wait=False)

    def start(rank, release):
        variables = {
            "RANK": str(rank),
            "WORLD_SIZE": "2",
            "RANKLINK_RUN_DIR": str(nodes[rank].wait_ready().run_dir),
            "RANKLINK_ROOT": nodes[0].address,
        }
        command = [PYTHONS[release], "-P", Path(__file__).with_name("recovery_rank.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = stack.enter_context(
            subprocess.Popen(command, env=os.environ | variables, **pipes)
        )
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        ranks = [start(0, "new"), start(1, last_rank)]
        assert [rank.stdout.readline().strip() for rank in ranks] == expected
        for rank in ranks:
            rank.stdin.close()
        assert [rank.wait(JOB_PATIENCE) for rank in ranks] == [0, 0]
