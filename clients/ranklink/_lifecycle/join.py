"""Joining a job."""

import secrets
import time
from asyncio import CancelledError
from functools import partial

from ranklink import tls
from ranklink._async.background import Background
from ranklink._async.steps import Steps
from ranklink._channels import drivers
from ranklink._config import labels, table_files
from ranklink._config.options import Options
from ranklink._daemon import connection
from ranklink._lifecycle import leave, shared_run_dir
from ranklink._lifecycle.member import Member
from ranklink.errors import Error, Unavailable
from ranklink.v1.job_pb2 import JoinRequest, JoinResponse
from ranklink.v1.types_pb2 import Roster

# A replacement that is taken in just before its deadline still gets this long to meet the others.
_RESUME_SECONDS = 5.0


def join(options: Options, deadline: float | None = None) -> Steps[Member]:
    deadline = deadline or time.monotonic() + options.setup_timeout
    if options.rank_table is None:
        return (yield from _join(options, deadline, b""))
    attempt = partial(_join, options, deadline)
    return (yield from table_files.once_complete("init", *options.rank_table, attempt, deadline))


def _join(options: Options, deadline: float, rank_table: bytes) -> Steps[Member]:
    request = JoinRequest(
        job=options.job,
        rank=options.rank,
        world_size=options.world_size,
        secret=options.secret,
        root=options.root,
        rank_table=rank_table,
        topology=table_files.read_topology("init") if rank_table else b"",
        host_address=options.host_address,
        interfaces=options.interfaces,
        family=options.family,
        nccl_interfaces=options.nccl_interfaces,
        replace=_replaces(options),
        encrypt=options.encrypt,
        request_id=secrets.token_hex(16),
    )
    for driver in options.drivers.values():
        driver.on_join(request)
    background = Background()
    try:
        member = yield from _call_join(options, background, request, deadline)
    except BaseException:
        background.stop()
        raise
    member.session.daemon.show_page(member.page.recorder)
    background.call(member.dispatcher.start)
    leave.at_exit(member)
    try:
        _check_encryption(options, member.job.roster)
        yield from member.rounds.resume(max(deadline, time.monotonic() + _RESUME_SECONDS))
    except (Error, KeyboardInterrupt, CancelledError) as error:
        yield from leave.leave(member, None, error)
        raise
    return member


def _check_encryption(options: Options, roster: Roster) -> None:
    if options.encrypt and not roster.encrypted:
        raise Unavailable(
            f"init: encryption is asked for, but job {options.job!r} runs without it; "
            "give a replacement the settings of the rank that it replaces"
        )
    if roster.encrypted and len(roster.sites) > 1 and (obstacle := tls.obstacle()):
        raise Unavailable(f"init: job {options.job!r} must be encrypted, but {obstacle}")


def _replaces(options: Options) -> bool:
    """The launcher's word is not about a later job that the process joins."""
    if options.replace is None:
        return options.is_restarted and not leave.has_joined()
    return options.replace


def _call_join(
    options: Options, background: Background, request: JoinRequest, deadline: float
) -> Steps[Member]:
    """Calls again if the daemon restarts."""
    run_dir = yield from shared_run_dir.choose(options, background, deadline)
    attach = drivers.advertise(options.drivers, labels.find())
    while True:
        daemon = yield from connection.connect(run_dir, deadline, background, attach)
        try:
            if options.encrypt and not daemon.can_encrypt:
                raise Unavailable(
                    f"init: encryption is asked for, but the daemon of node {daemon.node} is of an "
                    "older release or lacks OpenSSL; upgrade it, or run `ranklink doctor`"
                )
            joined = yield from daemon.call(request, JoinResponse, deadline)
            return Member(options, daemon, background, joined)
        except connection.Disconnected:
            daemon.close()
            if time.monotonic() >= deadline:
                problem = "stopped while this rank was joining"
                raise connection.daemon_down(run_dir, problem) from None
        except BaseException as error:
            daemon.close()
            if isinstance(error, Error):
                error.details |= {"job": options.job, "rank": options.rank, "operation": "init"}
            raise
