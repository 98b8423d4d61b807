"""Starting, stopping and finding daemons."""

import signal
import socket
import subprocess
import sys

import pytest

import ranklink
from ranklink.cli.keygen import write_key
from tests.tools.daemons import Daemon, cli, eventually, free_port
from tests.tools.inside import raises


def ranklinkd(*flags):
    command = [sys.executable, "-m", "ranklinkd", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def greet(group):
    channel = group.create_channel(1 - group.rank, "t")
    channel.notify(0)
    channel.wait(0)
    return channel.transport, str(channel.endpoints[0])


def test_a_second_daemon_is_refused_its_run_directory_and_its_port(daemon, scratch):
    same_directory = ranklinkd("--run-dir", daemon.run_dir, "--listen", "127.0.0.1:0")
    assert same_directory.returncode == 1
    assert f"another daemon (pid {daemon.process.pid})" in same_directory.stderr
    address = f"127.0.0.1:{daemon.ports()[0]}"
    same_port = ranklinkd("--run-dir", scratch / "other", "--listen", address)
    assert same_port.returncode == 1
    assert f"cannot listen on {address}: Address already in use" in same_port.stderr
    assert daemon.status()["pid"] == daemon.process.pid


def test_stale_sockets_are_no_obstacle_and_the_node_keeps_its_name(make_daemon):
    daemon = make_daemon().start()
    name = daemon.status()["node"]
    daemon.stop(signal.SIGKILL)
    assert {path.name for path in daemon.run_dir.iterdir()} == {
        "api.sock",
        "attach.sock",
        "goodbyes",
        "lock",
        "name-seed",
    }
    assert daemon.start().status()["node"] == name
    assert make_daemon().start().status()["node"] != name


def test_a_job_outlives_a_restart_that_changes_listen(make_daemon, launch, flags):
    daemon = make_daemon().start()
    name = daemon.status()["node"]

    def rank(group):
        flags.set(f"joined-{group.rank}")
        flags.wait("restarted")
        return group.create_channel(1 - group.rank, "after").transport

    job = launch.start(rank, on=[daemon])
    job.wait_for(flags, "joined-0", "joined-1")
    daemon.stop()
    daemon.command[-1] = "--listen=127.0.0.2:0"
    assert name in ranklinkd(*daemon.command[3:], "--check").stdout
    assert daemon.start().status()["node"] == name
    flags.set("restarted")
    assert job.results() == ["shm", "shm"]


def test_a_misspelt_key_is_an_error_and_check_starts_nothing(scratch):
    config = scratch / "ranklinkd.toml"
    config.write_text('run_dri = "run"')
    refused = ranklinkd("--config", config)
    assert (refused.returncode, "did you mean run_dir" in refused.stderr) == (2, True)
    config.write_text('run_dir = "run"')
    assert ranklinkd("--config", config, "--check").returncode == 0
    assert not (scratch / "run").exists()


def test_a_run_directory_may_have_any_name(scratch, launch):
    daemon = Daemon(scratch / "a b%41#?é").start()
    try:
        assert launch(lambda group: group.size, on=[daemon]) == [2, 2]
    finally:
        daemon.stop()


def test_init_waits_for_a_named_daemon_and_never_starts_one(make_daemon, launch, flags):
    def rank():
        with raises(ranklink.Timeout, "is not running", cause="daemon_down"):
            ranklink.init(timeout=0.2)
        flags.set("timed out")
        with ranklink.init() as group:
            return group.size

    daemon = make_daemon()
    job = launch.start(rank, 1, on=[daemon])
    flags.wait("timed out")
    assert not daemon.run_dir.exists()
    daemon.start()
    assert job.results() == [1]


def test_ranks_that_race_start_one_private_daemon(launch, private, scratch):
    torchrun = {"MASTER_ADDR": socket.gethostname(), "MASTER_PORT": "29500", "RANKLINK_JOB": ""}
    names = launch(lambda group: group.name, 4, RANKLINK_RUN_DIR="", **private, **torchrun)
    assert names == [f"{socket.gethostname()}:29500"] * 4
    assert (scratch / "ranklink").stat().st_mode & 0o777 == 0o700
    assert "127.0.0.1:" in cli("status", env=private).stdout


def test_a_private_directory_that_others_can_write_to_is_refused(monkeypatch, scratch):
    (scratch / "ranklink").mkdir()
    (scratch / "ranklink").chmod(0o777)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(scratch))
    with pytest.raises(ranklink.PermissionDenied, match="cannot be trusted"):
        ranklink.init()


def test_a_daemon_exits_when_idle_but_not_under_a_job(make_daemon, launch, flags):
    def rank():
        flags.set("started")
        with ranklink.init() as group:
            with raises(ranklink.Timeout):
                group.recv(bytearray(), timeout=2)
            return greet(group)[0]

    daemon = make_daemon("--idle-exit=1")
    job = launch.start(rank, on=[daemon])
    flags.wait("started")
    daemon.start()
    assert job.results() == ["shm", "shm"]
    assert daemon.process.wait(30) == 0


def test_a_daemon_with_no_key_serves_one_node(daemon):
    with pytest.raises(ranklink.Unavailable, match="no cluster key"):
        ranklink.init(rank=1, world_size=2, root=f"127.0.0.9:{free_port()}", run_dir=daemon.run_dir)


def test_a_wrong_key_is_refused_and_both_sides_say_why(start_nodes, make_daemon, scratch):
    (root,) = start_nodes(1)
    write_key(scratch / "wrong")
    stranger = make_daemon(f"--key-file={scratch / 'wrong'}").start()
    with pytest.raises(ranklink.PermissionDenied, match="different cluster keys"):
        ranklink.init(rank=1, world_size=2, root=root.address, run_dir=stranger.run_dir)
    for side in (root, stranger):
        eventually(lambda side=side: "different cluster keys" in side.log())


def test_a_join_waits_for_its_root_to_start(make_daemon, key_file, launch):
    port = free_port()
    root, other = (
        make_daemon(f"--key-file={key_file}", listen=[f"127.0.0.{n}:{port}"]) for n in "23"
    )
    other.start()
    with pytest.raises(
        ranklink.Timeout, match=f"no daemon is listening at 127.0.0.2:{port}"
    ) as error:
        ranklink.init(rank=1, world_size=2, root="127.0.0.2", run_dir=other.run_dir, timeout=0.3)
    assert error.value.cause == "daemon_down"
    job = launch.start(greet, on=[root, other])
    root.start()
    assert job.results() == [("tcp", root.address), ("tcp", other.address)]


def test_nodes_link_over_ipv6(make_daemon, key_file, launch):
    nodes = [
        make_daemon(f"--key-file={key_file}", listen=[f"[::1]:{free_port()}"]).start() for _ in "ab"
    ]
    assert launch(greet, on=nodes) == [("tcp", node.address) for node in nodes]


def test_three_nodes_hold_one_link_for_each_pair(start_nodes, launch):
    def rank(group):
        peers = [peer for peer in range(group.size) if peer != group.rank]
        channels = group.create_channels(ranklink.ChannelSpec(peer, "t") for peer in peers)
        group.barrier()
        return "".join(channel.transport[0] for channel in channels)

    nodes = start_nodes(3)
    assert launch(rank, 6, on=nodes) == ["stttt", "stttt", "ttstt", "ttstt", "tttts", "tttts"]
    for node in nodes:
        assert [link["state"] for link in node.status()["links"]] == ["up", "up"]
        eventually(lambda node=node: node.established() == 2)


def test_a_job_starts_from_a_rank_table_across_two_nodes(nodes, launch, scratch):
    table = scratch / "table.json"
    table.write_text(
        """{"version": "1.0", "status": "completed", "server_list": [
            {"server_id": "b", "host_ip": "127.0.0.3",
             "device": [{"rank_id": "1", "device_id": "0"}]},
            {"server_id": "a", "host_ip": "127.0.0.2",
             "device": [{"rank_id": "0", "device_id": "0"}]}
        ]}"""
    )
    results = launch(greet, on=nodes, RANKLINK_ROOT="", WORLD_SIZE="", RANK_TABLE_FILE=table)
    assert results == [("tcp", node.address) for node in nodes]
