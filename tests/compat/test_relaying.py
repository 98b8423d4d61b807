"""A roster's way down the tree, among real daemons of today and of the release."""

import sys

import pytest

from tests.compat.release import PYTHONS
from tests.tools.daemons import free_port

# With one branch at each node, five daemons make a tree that is three levels deep.
NARROW = (
    "import runpy; from ranklinkd.core.membership import relaying; relaying.FAN_OUT = 1; "
    "runpy.run_module('ranklinkd', run_name='__main__')"
)


@pytest.mark.parametrize("is_encrypted", [False, True], ids=["beside the release", "encrypted"])
def test_a_relayed_roster_reaches_every_node(make_daemon, key_file, launch, is_encrypted):
    def rank(group):
        group.barrier()
        return group.size

    port, options = free_port(), (f"--key-file={key_file}", *["--encrypt"] * is_encrypted)
    hosts = range(2, 6 if is_encrypted else 7)
    nodes = [make_daemon(*options, listen=[f"127.0.0.{host}:{port}"]) for host in hosts]
    for node in nodes[:4]:
        node.command[:3] = sys.executable, "-c", NARROW
    for node in nodes[4:]:
        node.command[0] = PYTHONS["old"]
    for node in nodes:
        node.start(wait=False)
    ready = [node.wait_ready() for node in nodes]
    assert launch.start(rank, len(nodes), on=ready).results() == [len(nodes)] * len(nodes)
