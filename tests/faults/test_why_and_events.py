"""`ranklink why` and `ranklink events`, on jobs that are stuck or failing."""

import json

import ranklink
from tests.tools.daemons import cli, eventually, watching
from tests.tools.inside import die, freeze, raises, thaw
from tests.tools.ranks import KILLED, each


def why(daemon, job, *options):
    done = cli("why", job.name, *options, "--run-dir", daemon.run_dir)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def blamed(diagnosis):
    return {(c["rank"], c["node"], c["pid"], c["cause"]) for c in diagnosis["culprits"]}


def test_why_lists_the_laggards_of_a_collective(nodes, launch, flags):
    eager, laggards, frozen = (1, 6), (0, 2, 3, 4, 5, 7), (2, 7)

    def rank(group):
        for _ in range(640):
            group.all_reduce(bytearray(1))
        flags.set(f"ready-{group.rank}")
        if group.rank in laggards:
            flags.wait("seen")
        group.all_reduce(bytearray(1))

    job = launch.start(rank, 8, on=nodes)
    job.wait_for(flags, *each("ready", range(8)))
    for number in frozen:
        freeze(job.ranks[number].pid)
    expected = {
        (r, f"node{r // 4}", job.ranks[r].pid, "frozen" if r in frozen else "not_calling")
        for r in laggards
    }
    eventually(lambda: blamed(nodes[0].report("why", job.name)) == expected)
    diagnosis, text = nodes[1].report("why", job.name, "--history"), why(nodes[1], job)
    assert blamed(diagnosis) == expected
    for number, node, pid, cause in expected:
        (line,) = [line for line in text.splitlines() if line.startswith(f"{cause}: rank {number}")]
        assert f"(node {node}, pid {pid})" in line
        assert "its last operation was all_reduce 640" in line
        history = diagnosis["ranks"][number]["activity"]["history"]
        assert [done["tag"] for done in history] == list(range(577, 641))
    for number in eager:
        assert diagnosis["ranks"][number]["waiting_for"] == list(laggards)
    assert "s in all_reduce 641\n|- rank 0 (node0" in text
    for number in frozen:
        thaw(job.ranks[number].pid)
    flags.set("seen")
    job.results()


def test_why_follows_a_job_from_forming_to_dead(start_nodes, launch, flags):
    def rank(group):
        if group.rank == 2:
            group.send(b"abc", 1, tag=77)
            flags.set("sent")
            flags.wait("die")
            die()
        if group.rank == 1:
            group.recv(bytearray(3), 2, tag=77)
        with raises(ranklink.PeerLost):
            group.recv(bytearray(1), group.rank + 1, tag=4)

    daemons = root, other = start_nodes(2)
    job = launch.start(rank, 3, ranks=[0, 1], on=[root, root, other])
    eventually(lambda: len(root.held()) == 2)
    assert blamed(root.report("why", job.name)) == {(2, "", 0, "never_joined")}
    assert "still forming" in why(root, job)

    last = launch.start(rank, 3, ranks=[2], on=[root, root, other], job=job.name)
    last.wait_for(flags, "sent")
    pids = [each.pid for each in (*job.ranks, *last.ranks)]
    eventually(
        lambda: blamed(other.report("why", job.name)) == {(2, "node1", pids[2], "not_calling")}
    )
    tree = why(root, job).splitlines()[2:5]
    assert tree[0].startswith(f"rank 0 (node0, pid {pids[0]}) has waited")
    assert tree[1].startswith("`- rank 1 ")
    assert tree[1].endswith("in recv (tag 4)")
    assert tree[2] == f"   `- rank 2 (node1, pid {pids[2]}): not calling"

    freeze(other.process.pid)
    partial = root.report("why", job.name)
    assert partial["silent_nodes"] == ["node1"]
    assert blamed(partial) == {(2, "node1", pids[2], "daemon_down")}
    assert "no answer from node1, so this picture is partial" in why(root, job)
    thaw(other.process.pid)

    flags.set("die")
    assert job.results() + last.results() == [None, None, KILLED]
    for daemon in daemons:
        diagnosis = daemon.report("why", job.name)
        assert blamed(diagnosis) == {(2, "node1", pids[2], "died")}
        assert "its last operation was send with rank 1" in diagnosis["culprits"][0]["detail"]
    rows = [line.split()[:6] for line in why(root, job, "--history").splitlines()]
    assert ["2", "1", "send", "1", "77", "3"] in rows

    unknown = cli("why", "no-such-job", "--run-dir", root.run_dir)
    assert unknown.returncode in (1, 2)
    assert job.name in unknown.stderr


def test_events_tell_a_job_s_story(make_daemon, launch, flags):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        if group.rank == 1:
            flags.wait("timed-out")
            die()
        channel.update_mem(add=[group.allocate(8, "r")])
        with raises(ranklink.Timeout):
            channel.wait(0, timeout=0.2)
        flags.set("timed-out")
        with raises(ranklink.PeerLost):
            channel.wait(0)

    daemon = make_daemon().start()
    with watching(daemon, "--json") as as_json, watching(daemon) as as_text:
        job = launch.start(rank, on=[daemon])
        job.results()
        daemon.stop()
        events = [json.loads(line) for line in as_json.stdout]
        lines = list(as_text.stdout)
        (complaint,) = as_text.stderr
        assert (as_text.wait(), "has stopped" in complaint) == (1, True)
    assert [line.split()[1] for line in lines] == [event["kind"] for event in events]
    assert {event["job"] for event in events} == {job.name}
    story = iter((event["kind"], event["rank"], event["cause"]) for event in events)
    for step in [
        ("joined", 0, ""),
        ("channel_ready", 0, ""),
        ("memory_updated", 0, ""),
        ("timed_out", 0, "not_calling"),
        ("rank_gone", 1, "died"),
    ]:
        assert step in story, lines


def test_a_reader_that_never_reads_holds_nothing_up(make_daemon, launch):
    # Enough to fill the reader's pipe, gRPC's buffers and then the daemon's queue.
    rounds, batch = 30, 100

    def rank(group):
        specs = [
            ranklink.ChannelSpec(1 - group.rank, "t" * 191, reuse_index=n) for n in range(batch)
        ]
        for _ in range(rounds):
            group.create_channels(specs)
            group.barrier()
            group.endpoint_pairs()[0].close()
            group.barrier()

    daemon = make_daemon().start()
    with watching(daemon, "--json") as reader:
        freeze(reader.pid)
        launch(rank, on=[daemon])
        thaw(reader.pid)
        assert any(json.loads(line)["kind"] == "dropped" for line in reader.stdout)
