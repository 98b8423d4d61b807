"""Health over gRPC, HTTP, the CLI and systemd's socket."""

import ctypes
import json
import os
import resource
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import pytest

from ranklink._linux import pidfd_open
from ranklinkd.edges.monitoring import health_port, http_probes
from tests.tools.daemons import PATIENCE, Daemon, cli, eventually, free_port
from tests.tools.floods import HTTP2_PREFACE
from tests.tools.probes import Probes, check, watch
from tests.tools.raw_rank import RawRank

_PIDFD_GETFD = 438
_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207
_WAIT_FOR_THREADS = 0x40000000


@pytest.fixture(scope="module")
def probed(session_scratch):
    probes = Probes()
    daemon = Daemon(session_scratch / "probed", *probes.flags).start()
    yield daemon, probes
    daemon.stop()


@contextmanager
def notifications(address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0"))
        manager.settimeout(PATIENCE)
        yield manager


def told(manager, start):
    """The next message that starts so."""
    while not (message := manager.recv(4096).decode()).startswith(start):
        pass
    return message


def kill_listener(daemon, is_wanted):
    """Shuts down the daemon's own listening socket, through a copy of its descriptor."""
    process = psutil.Process(daemon.process.pid)
    # A Unix listener's connections have its address too, and later numbers.
    number = min(c.fd for c in process.net_connections("all") if is_wanted(c))
    pidfd = pidfd_open(process.pid)
    copy = ctypes.CDLL(None).syscall(_PIDFD_GETFD, pidfd, number, 0)
    os.close(pidfd)
    with socket.socket(fileno=copy) as listener:
        listener.shutdown(socket.SHUT_RDWR)


def test_every_probe_passes_on_a_daemon_with_no_key(probed):
    daemon, probes = probed
    assert probes.get("/healthz") == probes.get("/readyz?verbose") == (200, "ok\n")
    assert probes.get("/healthz", "HEAD") == (200, "")
    for connect in (daemon.grpc, probes.grpc):
        with connect() as channel:
            assert check(channel) == check(channel, "ranklink.v1.JobService") == "SERVING"
            assert next(watch(channel, "other")) == "SERVICE_UNKNOWN"
            with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
                check(channel, "other")
    assert daemon.report("health") == {"healthy": True, "problems": [], "warnings": []}


@pytest.mark.parametrize(
    "method",
    [
        "ranklink.v1.NodeService/GetStatus",
        "ranklink.v1.JobService/Join",
        "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
def test_the_health_port_serves_nothing_else(probed, method):
    with probed[1].grpc() as channel, pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        channel.unary_unary(f"/{method}")(b"", timeout=PATIENCE)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET /healthz HTTP/1.0\n\n", 200),
        (b"GET /other HTTP/1.1\r\n\r\n", 404),
        (b"POST /metrics HTTP/1.1\r\n\r\n", 405),
        (b"GET /\r\n\r\n", 400),
        (HTTP2_PREFACE, 400),
        (b"\x16\x03\x01\x02\x00", 400),
        (b"GET /" + b"x" * 10_000, 431),
    ],
    ids=lambda value: str(value)[:20],
)
def test_odd_requests_are_answered(probed, sent, status):
    with socket.create_connection(("127.0.0.1", probed[1].http_port), PATIENCE) as client:
        client.sendall(sent)
        assert client.recv(4096).startswith(b"HTTP/1.1 %d " % status)


def test_a_request_may_come_in_parts_and_end_with_the_stream(probed):
    with socket.create_connection(("127.0.0.1", probed[1].http_port), PATIENCE) as client:
        for part in (b"GET /hea", b"lthz HTTP/1.", b"1\n"):
            client.sendall(part)
            time.sleep(0.02)
        client.shutdown(socket.SHUT_WR)
        assert client.recv(4096).startswith(b"HTTP/1.1 200 ")


def test_strays_cannot_use_up_descriptors(probed):
    daemon, probes = probed
    process = psutil.Process(daemon.process.pid)
    before = process.num_fds()
    with ExitStack() as stack:
        strays = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port), PATIENCE))
            for port, count in ((probes.http_port, 200), (probes.grpc_port, 400))
            for _ in range(count)
        ]
        assert probes.get("/healthz") == (200, "ok\n")
        most = http_probes.MAX_CONNECTIONS + health_port.MAX_CONNECTIONS
        assert process.num_fds() <= before + most + 2
        for stray in strays:
            with suppress(ConnectionResetError):
                while stray.recv(4096):
                    pass
        eventually(lambda: process.num_fds() <= before)
    assert probes.value("rejected_connections_total", reason="probe") >= 200
    with probes.grpc() as channel:
        assert check(channel) == "SERVING"


@pytest.mark.parametrize("opening", [b"", HTTP2_PREFACE], ids=["silent", "speaking"])
def test_strays_cannot_crowd_a_probe_out(probed, opening):
    _, probes = probed
    with ExitStack() as stack, probes.grpc() as channel:
        for port, data in ((probes.grpc_port, opening), (probes.http_port, opening[:3])):
            for _ in range(health_port.MAX_CONNECTIONS + 40):
                stray = socket.create_connection(("127.0.0.1", port), PATIENCE)
                stack.enter_context(stray).sendall(data)
        assert check(channel) == "SERVING"
        assert probes.get("/healthz") == (200, "ok\n")


def serves_grpc(task):
    """Older releases of gRPC read their sockets in a thread of Python's, which waits in epoll."""
    if (task / "comm").read_text().strip() in ("event_engine", "lifeguard"):
        return True
    # Just after a call, it may be asleep elsewhere: waiting for the interpreter's lock.
    for _ in range(50):
        if (task / "wchan").read_text() in ("ep_poll", "do_epoll_wait"):
            return True
        time.sleep(0.005)
    return False


@contextmanager
def grpc_hung(daemon):
    """Stops the threads that read gRPC's sockets, as a debugger would. The event loop runs on."""
    libc, pid = ctypes.CDLL(None), daemon.process.pid
    others = [task for task in Path(f"/proc/{pid}/task").iterdir() if task.name != str(pid)]
    threads = [int(task.name) for task in others if serves_grpc(task)]
    assert threads
    with ExitStack() as stack:
        for thread in threads:
            assert libc.ptrace(_PTRACE_SEIZE, thread, None, None) == 0
            stack.callback(libc.ptrace, _PTRACE_DETACH, thread, None, None)
            assert libc.ptrace(_PTRACE_INTERRUPT, thread, None, None) == 0
            os.waitpid(thread, _WAIT_FOR_THREADS)
        yield


def test_a_hung_grpc_server_turns_every_probe_red_until_it_answers(make_daemon, scratch):
    probes, address = Probes(), f"@{scratch}"
    environment = "env", f"NOTIFY_SOCKET={address}", "WATCHDOG_USEC=200000"
    daemon = make_daemon(*probes.flags, prefix=environment)
    problem = "the gRPC server does not answer"
    with notifications(address) as manager, probes.grpc() as channel:
        daemon.start()
        assert check(channel) == "SERVING"
        with grpc_hung(daemon):
            eventually(lambda: probes.get("/healthz") == (503, f"{problem}\n"))
            assert told(manager, "STATUS=unhealthy") == f"STATUS=unhealthy: {problem}"
            with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
                check(channel, timeout=0.2)
            assert cli("health", "--run-dir", daemon.run_dir, "--timeout=0.2").returncode == 1
            manager.setblocking(False)
            with pytest.raises(BlockingIOError):
                told(manager, "WATCHDOG=1")
            manager.settimeout(PATIENCE)
        told(manager, "WATCHDOG=1")
        assert (probes.get("/healthz"), check(channel)) == ((200, "ok\n"), "SERVING")


def test_a_stalled_daemon_fails_its_probes(probed):
    daemon, probes = probed
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(TimeoutError):
            probes.get("/healthz", timeout=0.2)
        with probes.grpc() as channel, pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            check(channel, timeout=0.2)
        done = cli("health", "--run-dir", daemon.run_dir, "--timeout=0.2")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert done.returncode == 1
    assert "did not answer within 0.2 s" in done.stderr
    lag = "event_loop_lag_seconds"
    eventually(lambda: probes.value(f"{lag}_bucket", le="0.25") < probes.value(f"{lag}_count"))


def test_a_node_that_is_down_and_a_shortage_leave_it_healthy(make_daemon, key_file):
    probes = Probes()
    daemon = make_daemon(f"--key-file={key_file}", *probes.flags).start()
    with RawRank(daemon.run_dir) as rank:
        rank.attach()
        with pytest.raises(grpc.RpcError, match="no daemon is listening"):
            rank.join("lonely", 1, 2, root=f"127.0.0.9:{free_port()}", timeout=0.2)
        limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        with socket.create_connection(("127.0.0.1", probes.http_port)):
            eventually(lambda: "cannot accept connections" in daemon.log())
            assert check(rank.api) == "SERVING"
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, limits)
    assert probes.get("/healthz") == (200, "ok\n")


def test_a_dead_listener_turns_every_probe_red(make_daemon, scratch):
    probes, port, address = Probes(), free_port(), f"@{scratch}"
    environment = "env", f"NOTIFY_SOCKET={address}", "WATCHDOG_USEC=200000"
    daemon = make_daemon(*probes.flags, listen=[f"127.0.0.2:{port}"], prefix=environment)
    with notifications(address) as manager, probes.grpc() as channel:
        daemon.start()
        statuses = watch(channel)
        assert next(statuses) == "SERVING"
        told(manager, "WATCHDOG=1")
        kill_listener(daemon, lambda c: c.laddr == ("127.0.0.2", port))
        problem = f"the listener on 127.0.0.2:{port} has died"
        assert next(statuses) == check(channel) == "NOT_SERVING"
        assert probes.get("/healthz") == probes.get("/readyz") == (503, f"{problem}\n")
        assert probes.value("healthy") == 0
        assert told(manager, "STATUS=") == f"STATUS=unhealthy: {problem}"
        manager.settimeout(0.3)
        with pytest.raises(TimeoutError):
            told(manager, "WATCHDOG=1")

    kill_listener(daemon, lambda c: c.laddr == str(daemon.run_dir / "attach.sock"))
    eventually(lambda: "the listener on attach.sock has died" in probes.get("/healthz")[1])
    done = cli("health", "--json", "--run-dir", daemon.run_dir)
    assert done.returncode == 1
    assert json.loads(done.stdout)["problems"][0] == problem
    assert problem in done.stderr
    (daemon.run_dir / "api.sock").unlink()
    eventually(lambda: "api.sock has been removed" in probes.get("/healthz")[1])


def test_a_dead_grpc_listener_is_noticed(make_daemon):
    probes = Probes()
    daemon = make_daemon(*probes.flags).start()
    kill_listener(daemon, lambda c: c.laddr == str(daemon.run_dir / "api.sock"))
    eventually(lambda: probes.get("/healthz") == (503, "the listener on api.sock has died\n"))
    kill_listener(daemon, lambda c: c.laddr[1:] == (probes.grpc_port,))
    eventually(lambda: "the listener on the health port has died" in probes.get("/healthz")[1])


def test_systemd_and_watchers_follow_a_start_a_reload_and_a_stop(make_daemon, scratch):
    probes, address, config = Probes(), str(scratch / "notify"), scratch / "config.toml"
    config.write_text("")
    environment = "env", f"NOTIFY_SOCKET={address}", "WATCHDOG_USEC=1000", "WATCHDOG_PID=1"
    daemon = make_daemon(f"--config={config}", *probes.flags, prefix=environment)
    with notifications(address) as manager, daemon.grpc() as unix, probes.grpc() as tcp:
        daemon.start(wait=False)
        # The watchdog is another process's, so nothing comes between these messages.
        assert manager.recv(4096).startswith(b"READY=1\nSTATUS=serving")
        watches = watch(unix), watch(tcp)
        assert [next(statuses) for statuses in watches] == ["SERVING"] * 2
        for text, result in (("", "ok"), ("nonsense", "failed")):
            config.write_text(text)
            before = time.monotonic()
            daemon.process.send_signal(signal.SIGHUP)
            reloading, when = manager.recv(4096).split(b"\nMONOTONIC_USEC=")
            assert reloading == b"RELOADING=1"
            assert before <= int(when) / 1e6 <= time.monotonic()
            assert manager.recv(4096).startswith(b"READY=1\n")
            eventually(lambda result=result: probes.value("reloads_total", result=result) == 1)
        assert probes.value("last_reload_successful") == 0
        daemon.stop()
        assert manager.recv(4096).startswith(b"STOPPING=1\n")
        assert [list(statuses) for statuses in watches] == [["NOT_SERVING"]] * 2


def test_health_fails_with_no_daemon(scratch):
    done = cli("health", "--json", "--run-dir", scratch)
    assert (done.returncode, json.loads(done.stdout)["healthy"]) == (1, False)
    assert f"no daemon is running in {scratch}" in done.stderr


@pytest.mark.parametrize("flag", ["--metrics", "--health"])
def test_a_port_in_use_is_a_clear_error(make_daemon, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        command = make_daemon(f"{flag}={address}").command
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1
    assert done.stderr.startswith(f"ranklinkd: cannot listen on {address}: Address already in use")
