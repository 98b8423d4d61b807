"""Finds the daemon, and runs the checks that need its answers."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from importlib.metadata import version

from ranklink._async.steps import run
from ranklink._daemon import run_dirs
from ranklink._daemon.connection import Daemon, try_connect
from ranklink._daemon.run_dirs import RunDir
from ranklink.cli.doctor import encryption, limits, nics, peers, permissions, rdma
from ranklink.cli.doctor.finding import Finding, fault, ok, text_and_fix, warning
from ranklink.cli.output import duration
from ranklink.cli.query import call
from ranklink.cli.reports.health import problems
from ranklink.errors import Error, InvalidArgument, Mismatch, PermissionDenied, Timeout
from ranklink.v1 import node_pb2

_TIMEOUT = 3.0
_LOG = "read its log (`journalctl -u ranklinkd`)"
_UPGRADE = "install one release for both, and restart the daemon; running jobs carry on"


def check(named: str | None, addresses: list[str]) -> Iterator[Finding]:
    has_answered = yield from _check(named, addresses)
    if not has_answered:
        yield from map(peers.unchecked, addresses)


def _check(named: str | None, addresses: list[str]) -> Generator[Finding, None, bool]:
    try:
        run_dir = run_dirs.find(named)
    except PermissionDenied as error:
        yield fault("run_dir.unsafe", *text_and_fix(str(error), _LOG))
        return False
    yield from permissions.check(run_dir)
    try:
        daemon = run(try_connect(run_dir, time.monotonic() + _TIMEOUT))
        if daemon is None:
            yield _absent(run_dir)
            return False
        with closing(daemon):
            yield from _check_running(daemon, addresses)
    except InvalidArgument:
        raise
    except Error as error:
        yield _failure(error)
        return False
    return True


def _check_running(daemon: Daemon, addresses: list[str]) -> Iterator[Finding]:
    status = call(daemon, node_pb2.GetStatusRequest(), node_pb2.GetStatusResponse, _TIMEOUT)
    who = f"node {status.node} (pid {status.pid}, up {duration(status.uptime)})"
    if faults := "; ".join(problems(daemon.run_dir, _TIMEOUT)):
        text = f"{who} is not serving: {faults}"
        yield fault("daemon.unhealthy", text, f"{_LOG}, and restart it")
    else:
        yield ok("daemon.ok", f"{who} is serving")
    if (own := version("ranklink")) == status.version:
        yield ok("version.ok", f"the library and the daemon are both {own}")
    else:
        text = f"the library is {own} and the daemon {status.version}"
        yield warning("version.differs", text, _UPGRADE)
    host = call(daemon, node_pb2.DescribeHostRequest(), node_pb2.DescribeHostResponse, _TIMEOUT)
    yield limits.daemon_descriptors(host.descriptors, host.descriptor_limit)
    yield from nics.check(host)
    if host.has_key:
        yield encryption.check_daemon(status)
        yield from rdma.check_daemon(status)
    for link in status.links:
        if link.state != "up":
            text = f"a job needs {link.node}, and has no link to it: {link.detail}"
            yield warning("link.down", text, "check that node's address with --peer")
    yield from peers.check(daemon, addresses, status.version)


def _absent(run_dir: RunDir) -> Finding:
    text = f"no daemon is running in {run_dir.path}"
    if run_dir.is_private:
        text += "; a job will start a private one, which serves this node alone"
        return warning("daemon.private", text, "for jobs on several nodes, install ranklinkd")
    fix = f"run `{run_dir.start_command}`, or name its directory with --run-dir"
    return fault("daemon.down", text, fix)


def _failure(error: Error) -> Finding:
    if isinstance(error, Timeout):
        fix = f"{_LOG}; resume it if it is stopped (`kill -CONT`), or else restart it"
        return fault("daemon.silent", str(error), fix)
    if isinstance(error, Mismatch):
        return fault("version.incompatible", text_and_fix(str(error), _LOG)[0], _UPGRADE)
    return fault("daemon.refuses", *text_and_fix(str(error), _LOG))
