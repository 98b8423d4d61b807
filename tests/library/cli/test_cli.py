import getpass
import json
import sys

import pytest

from tests.tools.daemons import cli, eventually
from tests.tools.paths import ROOT

DEMO = ROOT / "clients/examples/demo.py"


def write_table(path, size):
    devices = [
        {"rank_id": str(n), "device_id": str(n), "device_ip": f"192.0.2.{n + 1}"}
        for n in range(size)
    ]
    servers = [{"server_id": "198.51.100.1", "device": devices}]
    path.write_text(json.dumps({"version": "1.0", "status": "completed", "server_list": servers}))
    return path


def test_the_demo_runs_on_the_private_daemon(private):
    done = cli("run", "-n", 4, "--", sys.executable, DEMO, env=private)
    assert (done.returncode, done.stderr) == (0, "")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert [row[:5] for row in rows[1:5]] == [
        ["[0]", "0", "ring_0_1", "server", "shm"],
        ["[0]", "1", "ring_1_2", "server", "shm"],
        ["[0]", "2", "ring_2_3", "server", "shm"],
        ["[0]", "3", "ring_0_3", "client", "shm"],
    ]


def test_the_demo_runs_from_a_rank_table(private, scratch):
    table = write_table(scratch / "table.json", 8)
    done = cli("run", "-n", 8, "--rank-table", table, "--", sys.executable, DEMO, env=private)
    assert (done.returncode, done.stderr) == (0, "")
    assert "8 ranks moved and checked their data" in done.stdout


def test_run_exits_with_the_status_of_the_rank_that_failed(daemon):
    program = "import os, ranklink; g = ranklink.init(); g.rank == 1 and os._exit(7); g.barrier()"
    done = cli("run", "--run-dir", daemon.run_dir, "-n", 3, "--", sys.executable, "-c", program)
    assert done.returncode == 7
    assert "[2] ranklink.errors.PeerLost" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["run", "-n", "2"], "no command"),
        (["run", "-n", "0", "--", "true"], "-n is 0"),
        (["run", "--", "true"], "-n is None"),
        (["run", "-n", "3", "--rank-table", "two.json", "--", "true"], "expected 2, the number"),
        (["run", "--rank-table", "bad.json", "--", "true"], "bad.json: "),
        (["run", "--rank-table", "none.json", "--", "true"], "No such file"),
        (["bench", "--size", "big"], "'big' is not a size"),
        (["keygen", "two.json"], "two.json"),
    ],
)
def test_a_user_s_error_is_a_message(daemon, scratch, arguments, phrase):
    write_table(scratch / "two.json", 2)
    (scratch / "bad.json").write_text("{")
    done = cli(*arguments, env={"RANKLINK_RUN_DIR": str(daemon.run_dir)}, cwd=scratch)
    assert done.returncode == 2
    assert phrase in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", ["status", "channels"])
def test_reports_fail_when_no_daemon_runs(private, scratch, command):
    done = cli(command, env=private)
    assert (done.returncode, "no daemon is running" in done.stderr) == (1, True)
    assert not (scratch / "ranklink").exists()


def test_reports_show_what_ranks_hold_and_keep_their_text_harmless(daemon, launch, flags):
    def rank(group):
        group.create_channel(1 - group.rank, "a\n\x1b[2J", memory=[group.allocate(8, "r")])
        if group.rank == 1:
            flags.wait("seen")
        group.create_channel(1 - group.rank, "late")

    job = launch.start(rank, job="job\rname")
    eventually(lambda: len(daemon.channels()) == 3 and daemon.channels()[2]["state"] == "ready")
    status, channels = (cli(c, "--run-dir", daemon.run_dir).stdout for c in ("status", "channels"))
    listed = daemon.channels()
    flags.set("seen")
    job.results()
    assert "job\\rname, rank 0: channel 'late_0_1': rank 1 is alive, has not asked yet" in status
    assert str(job.ranks[1].pid) in status
    assert channels.splitlines()[1].split() == [
        *(
            "job\\rname",
            getpass.getuser(),
            "0",
            "1",
            "a\\n\\x1b[2J_0_1",
            "server",
            "cpu",
            "shm",
            "ready",
            "1",
            "-",
        )
    ]
    assert listed[0]["local_regions"] == [{"name": "r", "nbytes": 8, "token": 0, "opaque": ""}]
    assert "\r" not in daemon.log()


def test_status_shows_links_and_a_death_on_another_node(nodes, launch, flags):
    def rank(group):
        flags.set(f"joined-{group.rank}")
        flags.wait("seen")

    job = launch.start(rank, on=nodes, job="训练")
    job.wait_for(flags, "joined-0", "joined-1")
    job.ranks[1].kill()
    (listed,) = eventually(lambda: [j for j in nodes[0].status()["jobs"] if j["notes"]])
    text = cli("status", "--run-dir", nodes[0].run_dir).stdout
    flags.set("seen")
    job.results()
    assert 0 < listed["ranks"][0]["age"] < 120
    row = ["训练", getpass.getuser(), listed["generation"], "2", "0/2", str(job.ranks[0].pid)]
    assert row in [line.split()[:6] for line in text.splitlines()]
    assert "health     serving\n" in text
    assert "links      1 up: node1\n" in text
    assert f"训练: rank 1 (node node1, pid {job.ranks[1].pid}) has died" in text


def test_a_command_works_with_its_standard_streams_closed(scratch):
    done = cli("keygen", scratch / "key", prefix=["sh", "-c", '"$@" <&- >&-', "sh"])
    assert (done.returncode, done.stderr) == (0, "")
    assert len((scratch / "key").read_text()) == 65
