"""Today's unasked reports and `status --peer`, beside a daemon of the release."""

import json

from tests.compat.release import PYTHONS
from tests.tools.daemons import free_port, watching
from tests.tools.ranks import each


def test_a_node_of_the_release_gets_a_row_and_hides_no_stall(make_daemon, key_file, launch, flags):
    def rank(group):
        group.barrier()
        flags.set(f"ready-{group.rank}")
        flags.wait("watching" if group.rank else "seen")
        group.barrier()

    port, options = free_port(), (f"--key-file={key_file}",)
    old = make_daemon(*options, listen=[f"127.0.0.2:{port}"])
    old.command[0] = PYTHONS["old"]
    new = make_daemon(*options, "--stall-after=0.5", listen=[f"127.0.0.3:{port}"]).start()
    (row,) = new.report("status", "--peer", old.start().address)["nodes"]
    assert (row["outcome"], row["health"], bool(row["version"])) == ("ok", "too_old", True)

    job = launch.start(rank, on=[old, new])
    job.wait_for(flags, *each("ready", range(2)))
    with watching(new, "--json") as reader:
        events = map(json.loads, reader.stdout)
        flags.set("watching")
        stalled = next(event for event in events if event["kind"] == "stalled")
        assert [(c["rank"], c["cause"]) for c in stalled["culprits"]] == [(0, "not_calling")]
        flags.set("seen")
        assert any(event["kind"] == "resumed" for event in events)
    job.results()
