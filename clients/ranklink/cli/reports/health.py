"""Exit with 0 if the daemon is healthy, else 1. A warning, such as a dead RDMA port, gives 0."""

import os
from argparse import Namespace
from urllib.parse import quote

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from ranklink._daemon import run_dirs
from ranklink.cli.output import print_json, printable
from ranklink.cli.query import no_daemon
from ranklink.errors import Unavailable

_CHECK = "/grpc.health.v1.Health/Check"
_PROBLEM_KEY = "ranklink-problem-bin"
_WARNING_KEY = "ranklink-warning-bin"


def main(arguments: Namespace) -> int:
    found, warnings = examine(run_dirs.find(arguments.run_dir), arguments.timeout)
    if arguments.json:
        print_json({"healthy": not found, "problems": found, "warnings": warnings})
    elif not found:
        print("healthy", *(f"warning: {printable(text)}" for text in warnings), sep="\n")
    if found:
        raise Unavailable(f"unhealthy: {'; '.join(found)}")
    return 0


def problems(run_dir: run_dirs.RunDir, timeout: float) -> list[str]:
    """Empty if the daemon is healthy."""
    return examine(run_dir, timeout)[0]


def examine(run_dir: run_dirs.RunDir, timeout: float) -> tuple[list[str], list[str]]:
    """Problems and warnings. It does not attach, so no user's quota can fail a probe."""
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"unix:{quote(bytes(run_dir.api))}", options) as channel:
        check = channel.unary_unary(
            _CHECK, HealthCheckRequest.SerializeToString, HealthCheckResponse.FromString
        )
        try:
            answer, call = check.with_call(HealthCheckRequest(), timeout=timeout)
        except grpc.RpcError as error:
            return [_why_no_answer(run_dir, error, timeout)], []
    found, warnings = (
        [os.fsdecode(value) for key, value in call.trailing_metadata() if key == wanted]
        for wanted in (_PROBLEM_KEY, _WARNING_KEY)
    )
    if answer.status == HealthCheckResponse.SERVING:
        return [], warnings
    return found or ["the daemon is not serving"], warnings


def _why_no_answer(run_dir: run_dirs.RunDir, error: grpc.RpcError, timeout: float) -> str:
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return (
            f"the daemon in {run_dir.path} did not answer within {timeout:g} s; "
            "it may be stopped or overloaded"
        )
    if "Permission denied" in (error.details() or ""):
        return f"this user may not open {run_dir.api}; ask for access to that directory"
    return no_daemon(run_dir)
