import re
import runpy
import subprocess

import numpy as np
import pytest

import ranklink
from ranklink.cli.keygen import write_key
from tests.tools.daemons import eventually
from tests.tools.inside import exchange, pattern, raises
from tests.tools.paths import ROOT
from tests.tools.ranks import each
from tests.tools.reference import PRIME, check

DEMO = str(ROOT / "clients/examples/demo.py")


def test_the_demo_runs_across_two_hosts(start_hosts, launch):
    hosts = start_hosts(2)
    job = launch.start(lambda: runpy.run_path(DEMO, run_name="__main__") and None, 4, on=hosts)
    job.results(quiet=False)
    rows = [line.split() for line in job.ranks[0].output().splitlines()]
    assert [row[3] for row in rows[1:5]] == ["shm", "tcp", "shm", "tcp"]
    for host in hosts:
        listening = subprocess.check_output([*host.prefix, "ss", "-Hltn"], text=True)
        assert {line.split()[3] for line in listening.splitlines()} == {
            "0.0.0.0:16600",
            "[::]:16600",
        }


def test_a_host_with_the_wrong_key_is_refused(start_hosts, network, make_daemon, launch, scratch):
    def rank():
        with raises(
            ranklink.PermissionDenied, "'stranger' and 'host0' have different cluster keys"
        ):
            ranklink.init()

    (root,) = start_hosts(1)
    write_key(scratch / "wrong")
    flags = [f"--key-file={scratch / 'wrong'}", "--node-name=stranger"]
    stranger = make_daemon(*flags, listen=(), prefix=network.add_host().prefix).start()
    launch(rank, on=[root, stranger], ranks=[1])
    for side in (root, stranger):
        eventually(lambda side=side: "different cluster keys" in side.log())


def all_to_all(group):
    peers = [peer for peer in range(group.size) if peer != group.rank]
    region = group.allocate(group.size << 20, "r")
    channels = group.create_channels(ranklink.ChannelSpec(p, "t", memory=[region]) for p in peers)
    mine, inbox = pattern(1 << 20, group.rank), np.empty(1 << 20, np.uint8)
    for channel in channels:
        channel.put(mine, channel.remote("r"), group.rank << 20)
        channel.send(mine, async_op=True)
    for channel in channels:
        channel.recv(inbox)
        assert np.array_equal(inbox, pattern(1 << 20, channel.peer))
        assert np.array_equal(inbox, region.array().reshape(group.size, -1)[channel.peer])
    check(group, "all_to_all", PRIME)
    return {channel.transport for channel in channels}


@pytest.mark.parametrize(
    "set_up",
    [
        "mount -t tmpfs -o size=1m none /dev/shm && head -c 1048576 /dev/zero >/dev/shm/full",
        "mount -t tmpfs none /dev && mknod /dev/null c 1 3 && mknod /dev/urandom c 1 9",
    ],
    ids=["small and full", "absent"],
)
def test_shared_memory_needs_no_dev_shm(make_daemon, launch, set_up):
    prefix = ["unshare", "--mount", "sh", "-c", f'{set_up} && exec "$@"', "sh"]
    daemon = make_daemon(prefix=prefix).start()
    assert launch(all_to_all, 8, on=[daemon]) == [{"shm"}] * 8


def test_ranks_in_containers_share_memory(launch):
    container = ["unshare", "--pid", "--ipc", "--mount", "--net", "--fork", "--kill-child"]
    assert launch(all_to_all, 2, prefix=container) == [{"shm"}] * 2


def test_one_open_port_is_enough_and_no_rank_listens(start_hosts, launch, flags):
    def rank(group):
        transports = all_to_all(group)
        flags.set(f"up-{group.rank}")
        flags.wait("seen")
        return transports

    firewall = """table inet filter { chain input {
        type filter hook input priority 0; policy drop
        ct state established accept
        tcp dport 16600 accept
    }; }"""
    hosts = start_hosts(2)
    for host in hosts:
        subprocess.run([*host.prefix, "nft", "-f", "-"], input=firewall, text=True, check=True)
    job = launch.start(rank, 8, on=hosts)
    job.wait_for(flags, *each("up", range(8)))
    for host in hosts:
        listening = subprocess.check_output([*host.prefix, "ss", "-Hltnp"], text=True)
        assert set(re.findall(r"pid=(\d+)", listening)) == {str(host.process.pid)}
    flags.set("seen")
    assert job.results() == [{"shm", "tcp"}] * 8


def test_allowed_networks_bound_whom_a_daemon_accepts_and_dials(start_hosts, launch, scratch):
    def dials():
        with raises(ranklink.PermissionDenied, "may not dial 10.77.0.2", "allowed_networks"):
            ranklink.init()

    def is_refused():
        with raises(ranklink.Timeout, "cannot reach the root"):
            ranklink.init(timeout=0.5)

    def works(group):
        exchange(group.create_channel(1 - group.rank, "t", transport="tcp"))

    config = scratch / "config"
    config.write_text("")
    strict, other = start_hosts(2, f"--config={config}")
    config.write_text("allowed_networks = ['10.78.0.0/16']")
    assert strict.reload()
    launch(dials, on=[other, strict], ranks=[1])
    launch(is_refused, on=[strict, other], ranks=[1])
    assert "not in allowed_networks" in strict.log()
    launch(works, on=[strict])
    config.write_text("allowed_networks = ['10.78.0.0/16', '10.77.0.1/24']")
    assert strict.reload()
    launch(works, on=[strict, other])
