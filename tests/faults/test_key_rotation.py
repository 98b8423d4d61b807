"""The rotation of docs/guides/operations.md, by SIGHUP. tests/system does it under systemd."""

import signal

import pytest

import ranklink
from ranklink.cli.keygen import write_key
from tests.tools.daemons import eventually, free_port
from tests.tools.inside import connections, exchange, raises, reset
from tests.tools.ranks import each

STEPS = 6


@pytest.mark.parametrize("encrypt", ["--no-encrypt", "--encrypt"])
def test_the_key_changes_under_a_running_job(make_daemon, launch, flags, scratch, encrypt):
    def rank(group):
        first = group.create_channel(1 - group.rank, "first")
        for step in range(STEPS + 1):
            exchange(group.create_channel(1 - group.rank, f"step{step}"))
            exchange(first)
            flags.set(f"done{step}-{group.rank}")
            flags.wait(f"go{step}")
        # The channel heals with its own key, though the cluster key that gave it has gone.
        if group.rank:
            for connection in connections():
                reset(connection)
        exchange(first)
        return first.transport, first.encrypted

    def left_behind():
        with raises(ranklink.PermissionDenied, "different cluster keys"):
            ranklink.init()

    files = [scratch / name for name in ("a.key", "b.key", "old.key", "new.key")]
    for file in files:
        write_key(file)
    old, new = (file.read_text() for file in files[2:])
    for file in files[:2]:
        file.write_text(old)
    port = free_port()
    *nodes, stale = (
        make_daemon(f"--key-file={file}", encrypt, listen=[f"127.0.0.{n + 2}:{port}"]).start()
        for n, file in enumerate(files[:3])
    )
    job = launch.start(rank, on=nodes)
    changes = [(keys, n) for keys in (old + new, new + old, new) for n in range(2)]
    for step, (keys, n) in enumerate(changes):
        job.wait_for(flags, *each(f"done{step}", range(2)))
        files[n].write_text(keys)
        reload(nodes[n])
        # A link that is up never looks at the key again, so the other node must make a new one.
        nodes[1 - n].stop()
        nodes[1 - n].start()
        flags.set(f"go{step}")
    flags.set(f"go{STEPS}")
    assert job.results() == [("tcp", encrypt == "--encrypt")] * 2
    launch(left_behind, on=[nodes[1], stale], ranks=[1])


def reload(daemon):
    before = daemon.log().count("reloaded")
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.log().count("reloaded") > before)
