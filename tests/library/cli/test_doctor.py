import errno
import signal
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import pytest

from ranklink.cli.doctor import limits, single_copy
from ranklink.cli.keygen import write_key
from ranklink.v1 import node_pb2
from ranklink.v1.node_pb2_grpc import NodeServiceStub
from ranklinkd.peers.handshake import Handshake, Identity, Refused
from tests.tools import no_single_copy
from tests.tools.daemons import PATIENCE, cli, eventually, free_port
from tests.tools.doctor import doctor, faults, said
from tests.tools.raw_rank import RawRank

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


def address_of(server):
    return f"127.0.0.1:{server.getsockname()[1]}"


@contextmanager
def server_that_says(words):
    def answer():
        with suppress(OSError), server.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(words)
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(4096):
                pass

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        thread = threading.Thread(target=answer)
        thread.start()
        yield address_of(server)
        thread.join()


def check_peers(daemon, *peers, timeout=PATIENCE):
    with RawRank(daemon.run_dir) as asker:
        asker.attach()
        request = node_pb2.CheckPeersRequest(peers=peers, timeout=timeout)
        return NodeServiceStub(asker.api).CheckPeers(request, metadata=asker.metadata).checks


def test_a_sound_node_has_no_fault(daemon):
    found = doctor(daemon.run_dir)
    assert not faults(found)
    assert {"daemon.ok", "version.ok", "socket.ok", "network.no_key"} <= found.keys()
    assert f"pid {daemon.process.pid}" in said(found, "daemon.ok")
    assert "lo is up: 127.0.0.1, MTU" in said(found, "nic.ok")
    has_yama = YAMA.exists() and int(YAMA.read_text())
    assert ("single_copy.yama" if has_yama else "single_copy.ok") in found


def test_the_local_checks_run_with_no_daemon(scratch):
    done = cli("doctor", "--run-dir", scratch / "no\x1b[2J ne", "--peer", "127.0.0.1:1")
    assert (done.returncode, done.stderr) == (1, "")
    rows = [line.split()[:2] for line in done.stdout.splitlines()]
    assert rows[:3] == [["FAULT", "daemon.down"], ["fix:", "run"], ["FAULT", "peer.unchecked"]]
    assert "single_copy." in done.stdout
    assert "\x1b" not in done.stdout
    assert done.stdout.splitlines()[-1].startswith("2 faults, ")


def test_a_user_of_private_daemons_needs_none_running(private, scratch):
    found = doctor(None, env=private)
    assert ("daemon.private" in found, faults(found)) == (True, set())
    assert not (scratch / "ranklink").exists()


def test_faults_of_the_daemon_and_its_directory(make_daemon):
    daemon = make_daemon(prefix=["prlimit", "--nofile=256"]).start()
    daemon.run_dir.chmod(0o777)
    (daemon.run_dir / "attach.sock").chmod(0o600)
    found = doctor(daemon.run_dir, prefix=["prlimit", "--nofile=128:"])
    assert faults(found) == {"run_dir.unsafe", "daemon_files.low", "files.low"}
    assert f"chmod go-w {daemon.run_dir}" in said(found, "run_dir.unsafe")
    assert "attach.sock (mode 0600" in said(found, "socket.restricted")
    assert " of 256 descriptors" in said(found, "daemon_files.low")

    daemon.run_dir.chmod(0o755)
    daemon.process.send_signal(signal.SIGSTOP)
    (daemon.run_dir / "api.sock").unlink()
    assert faults(doctor(daemon.run_dir)) == {"daemon.silent", "socket.missing"}


def test_a_daemon_near_its_descriptor_limit_is_at_fault():
    assert limits.daemon_descriptors(60_000, 65_536).code == "daemon_files.exhausted"
    assert limits.daemon_descriptors(600, 65_536).code == "daemon_files.ok"


def test_a_daemon_of_another_release_is_named(make_daemon, key_file, nodes, scratch):
    (scratch / "ranklink-9.9.dist-info").mkdir()
    (scratch / "ranklink-9.9.dist-info/METADATA").write_text("Name: ranklink\nVersion: 9.9\n")
    newer = make_daemon(f"--key-file={key_file}", prefix=["env", f"PYTHONPATH={scratch}"]).start()
    found = doctor(newer.run_dir, nodes[0].address)
    assert not faults(found)
    assert "and the daemon 9.9" in said(found, "version.differs")
    assert "and this node 9.9" in said(found, "peer.version_differs")


@pytest.mark.parametrize(("verdict", "severity"), [("deny", "warning"), ("kill", "fault")])
def test_a_seccomp_filter_is_named(scratch, verdict, severity):
    prefix = ["prlimit", "--core=0", sys.executable, no_single_copy.__file__, verdict]
    (finding,) = doctor(scratch, prefix=prefix)["single_copy.seccomp"]
    assert finding["severity"] == severity
    assert "allow process_vm_readv" in finding["fix"]


@pytest.mark.parametrize(
    ("own", "other", "scope", "is_filtered", "code", "phrase"),
    [
        (0, errno.EPERM, 1, True, "yama", "ptrace_scope=0 with sysctl"),
        (0, errno.EPERM, 3, False, "yama", "reboot"),
        (0, 0, 1, False, "yama", "without CAP_SYS_PTRACE"),
        (errno.EPERM, errno.EPERM, 1, True, "seccomp", "profile"),
        (errno.ENOSYS, errno.ENOSYS, 0, False, "unsupported", "CONFIG_CROSS_MEMORY_ATTACH"),
        (0, errno.EPERM, 0, True, "denied", "AppArmor"),
    ],
)
def test_the_cause_of_two_copies(own, other, scope, is_filtered, code, phrase):
    finding = single_copy.explain(own, other, scope, is_filtered)
    assert finding.code == f"single_copy.{code}"
    assert phrase in finding.text + finding.fix


def test_each_kind_of_peer_is_told_apart(nodes, daemon, make_daemon, key_file, scratch):
    write_key(scratch / "other")
    stranger, twin = (
        make_daemon(*flags, listen=[f"127.0.0.1:{free_port()}"]).start(wait=False)
        for flags in (
            [f"--key-file={scratch / 'other'}"],
            [f"--key-file={key_file}", "--node-name=node0"],
        )
    )
    with (
        server_that_says(b"HTTP/1.1 400 Bad Request\r\n\r\n") as web,
        server_that_says(b"") as curt,
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        peers = {
            "peer.ok": "127.0.0.3",
            "peer.itself": nodes[0].address,
            "peer.key_differs": stranger.wait_ready().address,
            "peer.same_name": twin.wait_ready().address,
            "peer.peer_has_no_key": f"127.0.0.1:{daemon.ports()[0]}",
            "peer.not_ranklink": web,
            "peer.hung_up": curt,
            "peer.refused": address_of(closed),
        }
        found = doctor(nodes[0].run_dir, *peers.values())
    assert faults(found) == peers.keys() - {"peer.ok", "peer.itself"}
    for code, address in peers.items():
        assert said(found, code).startswith(address)
    assert f"{nodes[1].address} is node node1" in said(found, "peer.ok")
    assert "round trip" in said(found, "peer.ok")
    assert "network.loopback_only" in found
    assert key_file.read_text().split()[-1] not in str(found)
    assert [check.outcome for check in check_peers(daemon, nodes[0].address)] == ["no_key"]


def test_a_check_has_a_deadline(nodes):
    with ExitStack() as stack:
        mute, full = (
            stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0)) for _ in range(2)
        )
        # With its queue full, a listener drops what comes, as a firewall does.
        stack.enter_context(socket.create_connection(full.getsockname()))
        checks = check_peers(nodes[0], address_of(mute), address_of(full), timeout=0.5)
    assert [check.outcome for check in checks] == ["no_answer", "silent"]


def test_a_check_leaves_a_live_link_alone(nodes, launch, flags):
    def rank(group):
        flags.set(f"joined-{group.rank}")
        flags.wait("checked")

    def connections():
        every = psutil.Process(nodes[0].process.pid).net_connections("tcp")
        return {(each.laddr, each.raddr) for each in every if each.raddr}

    job = launch.start(rank, on=nodes)
    job.wait_for(flags, "joined-0", "joined-1")
    before = connections()
    assert before
    for here, there in (nodes, reversed(nodes)):
        (check,) = check_peers(here, there.address)
        assert (check.outcome, check.round_trip > 0) == ("ok", True)
    eventually(lambda: connections() == before)
    flags.set("checked")
    job.results()


def test_wrong_peers_are_refused(nodes):
    done = cli("doctor", "--run-dir", nodes[0].run_dir, "--peer", "127.0.0.1:99999")
    assert (done.returncode, done.stdout) == (2, "")
    assert "'127.0.0.1:99999'; expected HOST[:PORT]" in done.stderr
    with pytest.raises(grpc.RpcError, match="at most 64"):
        check_peers(nodes[0], *[nodes[1].address] * 65)


def test_a_caller_with_no_token_learns_only_totals(nodes):
    with nodes[0].grpc() as channel:
        stub = NodeServiceStub(channel)
        status = stub.GetStatus(node_pb2.GetStatusRequest())
        assert status.HasField("totals")
        assert [*status.jobs, *status.listeners, *status.links] == []
        for method, request in (
            (stub.DescribeHost, node_pb2.DescribeHostRequest()),
            (stub.CheckPeers, node_pb2.CheckPeersRequest(peers=[nodes[1].address])),
        ):
            with pytest.raises(grpc.RpcError) as refusal:
                method(request)
            assert refusal.value.code() is grpc.StatusCode.PERMISSION_DENIED
    assert nodes[0].status()["listeners"]


def test_a_check_cannot_be_passed_off_as_a_link():
    keys = (bytes(32),)
    hello = Handshake(Identity("a", "1", keys), dialling=True, is_check=True).start()
    with pytest.raises(Refused, match="mixed up"):
        Handshake(Identity("b", "2", keys), dialling=False).receive(hello)
