"""Who turns encryption on, who refuses it, and where keys go."""

import base64
import os
import subprocess

import numpy as np
import pytest

import ranklink
from tests.tools.daemons import cli, eventually, free_port
from tests.tools.inside import die, exchange, freeze, raises
from tests.tools.patience import PATIENCE
from tests.tools.ranks import each
from tests.tools.reference import check


def encrypted_peers(group):
    """Makes a channel to every other rank."""
    peers = [peer for peer in range(group.size) if peer != group.rank]
    channels = group.create_channels([ranklink.ChannelSpec(peer, "t") for peer in peers])
    check(group, "all_reduce", 100_000)
    defaults = group._member.channels.defaults.values()
    assert all(end.info.encrypted == (end.info.transport == "tcp") for end in defaults)
    return [channel.peer for channel in channels if channel.encrypted]


def test_one_rank_encrypts_the_channels_of_all_between_nodes(launch, nodes):
    def rank():
        with ranklink.init(encrypt=os.environ["RANK"] == "3") as group:
            return encrypted_peers(group)

    assert launch(rank, 4, on=nodes) == [[2, 3], [2, 3], [0, 1], [0, 1]]


def test_a_program_cannot_turn_the_variable_off(launch):
    def rank():
        with ranklink.init(encrypt=False, transport="tcp") as group:
            return encrypted_peers(group)

    assert launch(rank, RANKLINK_ENCRYPT=" Yes ") == [[1], [0]]


def test_bad_requests_are_refused_at_once(monkeypatch):
    with pytest.raises(ranklink.InvalidArgument, match="encrypt"):
        ranklink.init(encrypt="no")
    with pytest.raises(ranklink.Unavailable, match="the transport rdma has none"):
        ranklink.init(encrypt=True, transport="rdma")
    monkeypatch.setenv("RANKLINK_ENCRYPT", "maybe")
    with pytest.raises(ranklink.InvalidArgument, match=r"RANKLINK_ENCRYPT.*maybe"):
        ranklink.init()


@pytest.mark.parametrize("asking", [0, 1], ids=["root", "other"])
def test_either_daemon_encrypts_and_shows_it_but_no_key(
    make_daemon, key_file, launch, flags, scratch, asking
):
    def rank(group):
        create = group.create_channel
        ends = [create(1 - group.rank, tag)._end for tag in "ab"]
        (scratch / f"keys{group.rank}").write_text(" ".join(end._key.hex() for end in ends))
        flags.set(f"ready-{group.rank}")
        flags.wait("seen")
        return encrypted_peers(group)

    port = free_port()
    nodes = [
        make_daemon(
            f"--key-file={key_file}",
            "--log-level=debug",
            "--encrypt" if number == asking else "--no-encrypt",
            listen=[f"127.0.0.{number + 2}:{port}"],
        ).start()
        for number in range(2)
    ]
    job = launch.start(rank, on=nodes, RANKLINK_ENTRY_LOG=1)
    job.wait_for(flags, *each("ready", range(2)))
    node, bundle, trace = nodes[asking], scratch / "bundle", scratch / "trace"
    commands = [
        ["status"],
        ["channels"],
        ["channels", "--json"],
        ["doctor", "--bundle", bundle, "--peer", nodes[1 - asking].address],
        ["trace", job.name, "--seconds=0.1", "--output", trace],
    ]
    shown = [cli(*command, "--run-dir", node.run_dir).stdout for command in commands]
    assert "(encrypted)" in shown[0]
    assert f"{job.name}: encrypted between nodes" in shown[0]
    assert "tcp+tls" in shown[1]
    assert all(part in shown[3] for part in ("encryption.on", "openssl.ok", "ms, encrypted"))
    flags.set("seen")
    assert job.results(quiet=False) == [[1], [0]]

    keys, theirs = ((scratch / f"keys{rank}").read_text().split() for rank in range(2))
    assert keys == theirs
    assert len({*keys, key_file.read_text().strip()}) == 3
    shown += [bundle.read_text(), trace.read_text(), *(each.log() for each in nodes)]
    shown += [rank.output() for rank in job.ranks]
    for key in map(bytes.fromhex, keys):
        for spelling in (key.hex(), base64.b64encode(key).decode(), repr(key)[2:-1]):
            assert not any(spelling in text for text in shown)


def test_a_job_stays_encrypted_through_restarts_and_recovery(start_nodes, launch, flags):
    def rank(group):
        if not os.environ.get("RANKLINK_REPLACE"):
            exchange(group.create_channel(1 - group.rank, "first"))
            flags.meet("ready", group.rank, range(2))
            flags.wait("restarted")
            assert encrypted_peers(group)
            group.barrier()
            if group.rank == 1:
                die()
            with raises(ranklink.PeerLost):
                group.recv(bytearray(1), 1)
            flags.set("lost")
            group = group.recover()
        with group:
            return encrypted_peers(group)

    nodes = start_nodes(2)
    job = launch.start(rank, on=nodes, RANKLINK_ENCRYPT=1)
    job.wait_for(flags, *each("ready", range(2)))
    for node in nodes:
        node.stop()
    for node in nodes:
        node.start()
    eventually(lambda: [end["encrypted"] for end in nodes[0].channels()] == [True])
    flags.set("restarted")
    job.wait_for(flags, "lost")
    replacement = launch.start(rank, ranks=[1], on=nodes, job=job.name, RANKLINK_REPLACE=1)
    assert (job.results()[0], replacement.results()) == ([1], [[0]])


def test_a_sender_that_freezes_within_a_record_is_blamed_and_not_its_link(launch, nodes, flags):
    def rank(group):
        data = np.zeros(32 << 20, np.uint8)
        group.recv(data, 1) if group.rank == 0 else group.send(data, 0)
        flags.set(f"ready-{group.rank}")
        while group.rank == 1:
            group.send(data, 0)
        with raises(ranklink.Timeout, cause="frozen", ranks=[1]):
            while True:
                group.recv(data, 1, timeout=1.5 + PATIENCE / 20)
        flags.set("blamed")
        die()

    job = launch.start(rank, on=nodes, RANKLINK_ENCRYPT=1)
    job.wait_for(flags, *each("ready", range(2)))
    freeze(job.ranks[1].pid)
    job.wait_for(flags, "blamed")
    job.ranks[1].kill()
    job.results()


def test_a_rank_without_openssl_fails_the_job_at_every_rank(launch, nodes, scratch):
    def rank():
        if os.environ["RANK"] == "1":
            with raises(ranklink.Unavailable, "OpenSSL cannot be loaded", "install OpenSSL"):
                ranklink.init(encrypt=True)
        with raises(ranklink.Unavailable, "rank 1 on node node1 cannot encrypt", ranks=[1]):
            ranklink.init(encrypt=os.environ["RANK"] == "0")
        with ranklink.init() as group:
            group.barrier()

    # A stand-in for a host that lacks OpenSSL: a libssl with no functions.
    empty = ["g++", "-shared", "-x", "c++", "/dev/null", "-o", scratch / "libssl.so.3"]
    subprocess.run(empty, check=True, timeout=PATIENCE)
    first = launch.start(rank, ranks=[0], on=nodes)
    lacking = {"prefix": ["env"], "LD_LIBRARY_PATH": scratch}
    second = launch.start(rank, ranks=[1], on=nodes, job=first.name, **lacking)
    assert first.results() + second.results() == [None, None]


@pytest.fixture
def without_tls13(scratch):
    """The variables of a host whose OpenSSL loads, but may not speak TLS 1.3."""
    sections = "openssl_conf = a", "[a]", "ssl_conf = b", "[b]", "system_default = c", "[c]"
    (scratch / "openssl.cnf").write_text("\n".join([*sections, "MaxProtocol = TLSv1.2\n"]))
    return {"OPENSSL_CONF": str(scratch / "openssl.cnf")}


def test_a_daemon_whose_openssl_forbids_tls13_says_so_and_stays_healthy(
    make_daemon, key_file, without_tls13
):
    port, key = free_port(), f"--key-file={key_file}"
    prefix = ["env", *map("=".join, without_tls13.items())]
    unable = make_daemon(key, listen=[f"127.0.0.2:{port}"], prefix=prefix).start()
    asking = make_daemon(key, "--encrypt", listen=[f"127.0.0.3:{port}"]).start()
    command = "doctor", "--peer", unable.address, "--run-dir", asking.run_dir
    findings = cli(*command, prefix=prefix).stdout
    assert all(part in findings for part in ("peer.cannot_encrypt", "openssl.missing", ".cnf"))
    assert unable.report("health")["healthy"]


def test_a_rank_whose_openssl_forbids_tls13_fails_at_init(launch, nodes, without_tls13):
    def rank():
        if os.environ["RANK"] == "1":
            with raises(ranklink.Unavailable, "must be encrypted", "openssl.cnf"):
                ranklink.init()
            return
        with raises(ranklink.Error, "openssl.cnf"), ranklink.init(encrypt=True) as group:
            group.barrier()

    first = launch.start(rank, ranks=[0], on=nodes)
    second = launch.start(
        rank, ranks=[1], on=nodes, job=first.name, prefix=["env"], **without_tls13
    )
    assert first.results() + second.results() == [None, None]
