"""A reset connection heals only if both ranks and both daemons know how."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.compat.release import PYTHONS
from tests.tools.daemons import free_port
from tests.tools.patience import JOB_PATIENCE


@pytest.mark.parametrize("old", [None, "rank 0", "rank 1", "daemon 0", "daemon 1"])
def test_with_any_part_of_the_release_a_reset_is_link_down(make_daemon, key_file, old):
    def python_of(part):
        return PYTHONS["old" if part == old else "new"]

    # A rank that waited for a new connection would outlast the test.
    port, settings = free_port(), [f"--key-file={key_file}", "--node-timeout=3600"]
    nodes = [make_daemon(*settings, listen=[f"127.0.0.{host}:{port}"]) for host in (2, 3)]
    with ExitStack() as stack:
        ranks = []
        for rank, node in enumerate(nodes):
            node.command[0] = python_of(f"daemon {rank}")
            node.start(wait=False)
        for rank, node in enumerate(nodes):
            variables = {
                "RANK": str(rank),
                "WORLD_SIZE": "2",
                "RANKLINK_RUN_DIR": str(node.wait_ready().run_dir),
                "RANKLINK_ROOT": nodes[0].address,
            }
            command = [python_of(f"rank {rank}"), "-P", Path(__file__).with_name("reset_rank.py")]
            process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        said = [(rank.communicate(timeout=JOB_PATIENCE)[0], rank.returncode) for rank in ranks]
    assert said == [(b"link_down\n" if old else b"healed\n", 0)] * 2
