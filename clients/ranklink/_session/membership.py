"""Joining a job and leaving it."""

import atexit
import os
import secrets
import time
from contextlib import suppress
from functools import partial

from ranklink._async.background import Background
from ranklink._async.steps import Steps, poll, run
from ranklink._base import faults
from ranklink._channels.end import End
from ranklink._config import table_files
from ranklink._config.options import Options
from ranklink._daemon import connection, shared_run_dir
from ranklink._daemon.connection import Disconnected
from ranklink._daemon.run_dirs import Place
from ranklink._session import goodbyes, process_exit
from ranklink._session.listener import Listener
from ranklink._session.member import Member
from ranklink.errors import Cause, Error, PeerLost, StaleHandle
from ranklink.v1.diagnosis_pb2 import Wait
from ranklink.v1.job_pb2 import JoinRequest, JoinResponse, LeaveRequest, LeaveResponse
from ranklink.v1.types_pb2 import Fault

# A rank that leaves on an exception is not kept waiting for peers that may never receive.
_HURRIED_SECONDS = 0.1
# Long enough for a daemon to restart.
_LEAVE_SECONDS = 3.0
_MOST_PEERS = 128
_PASSED_ON = " left after that"

live: list[Member] = []
# Memory that a frozen peer may yet write to, and what a forked child must not finalize.
_kept_forever: list[object] = []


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
        request_id=secrets.token_hex(16),
    )
    background = Background()
    try:
        place = yield from shared_run_dir.place(options, background, deadline)
        member = yield from _enrol(options, place, background, request, deadline)
    except BaseException:
        background.stop()
        raise
    member.daemon.show_page(member.recorder)
    background.call(Listener(member).start)
    live.append(member)
    process_exit.when_a_worker_ends(leave_all)
    return member


def _enrol(
    options: Options, place: Place, background: Background, request: JoinRequest, deadline: float
) -> Steps[Member]:
    while True:
        daemon = yield from connection.connect(place, deadline, background)
        try:
            joined = yield from daemon.call(request, JoinResponse, deadline)
            return Member(options, daemon, background, joined)
        except Disconnected:
            daemon.close()
            if time.monotonic() >= deadline:
                raise connection.daemon_down(place, "stopped while this rank was joining") from None
        except BaseException as error:
            daemon.close()
            if isinstance(error, Error):
                error.details |= {"job": options.job, "rank": options.rank, "operation": "init"}
            raise


def leave(member: Member, timeout: float | None, raised: BaseException | None) -> Steps[None]:
    """`raised` is the exception that the rank is leaving with, if any."""
    if member not in live:
        return
    deadline = member.setup_deadline("close", timeout)
    if not faults.is_failure(raised):
        raised = None
    if raised:
        deadline = min(deadline, time.monotonic() + _HURRIED_SECONDS)
    live.remove(member)
    farewell = _farewell(member, raised)
    is_heard = False
    try:
        yield from _finish_sends(member, deadline)
        for end in _close_channels(member, farewell):
            if end.is_open:
                yield from member.release(end, deadline)
        request = LeaveRequest(lease=member.lease, fault=Fault(**farewell.fault_fields()))
        goodbyes.show(member, farewell)
        if not member.is_attached:
            # The next daemon may look for it before this rank has found that daemon.
            goodbyes.write(member, farewell)
        with suppress(Error):
            yield from member.call(request, LeaveResponse, time.monotonic() + _LEAVE_SECONDS)
            is_heard = True
    finally:
        _close_channels(member, farewell)
        if not is_heard:
            goodbyes.show(member, farewell)
            goodbyes.write(member, farewell)
        _free(member)


def _finish_sends(member: Member, deadline: float) -> Steps[None]:
    def is_quiet() -> bool:
        is_busy = any(group.native.is_busy() for group in member.groups.copy().values())
        return not is_busy and not any(native.is_sending() for native in member.natives())

    if not is_quiet():
        with member.lock:
            peers = {e.info.peer for e in member.ends.values() if e.native.is_sending()}
        wait = Wait(
            operation="close", peers=sorted(peers)[:_MOST_PEERS], detail="sends are pending"
        )
        with member.waits.showing(wait, time.monotonic(), deadline):
            yield from poll(is_quiet, deadline)


def _farewell(member: Member, raised: BaseException | None) -> Error:
    cause = member.first_cause()
    if cause is None and isinstance(raised, Error):
        cause = raised
    if cause:
        reason = str(faults.at_its_source(cause))
        sequel = "" if reason.endswith(_PASSED_ON) else f"; rank {member.rank}{_PASSED_ON}"
        return cause.reworded(reason + sequel)
    after = f" after {type(raised).__name__}: {raised}".rstrip(": ") if raised else ""
    return member.blame(PeerLost, Cause.LEFT, member.rank, f"has left the job{after}")


def _close_channels(member: Member, farewell: Error) -> list[End]:
    with member.lock:
        member.is_closed = True
        member.farewell = faults.pack(farewell)
        ends = list(member.ends.values())
        for end in ends:
            end.error = end.error or StaleHandle("the group is closed")
            end.native.close(member.farewell)
        member.worker.close_default_channels(member.farewell)
        for group in member.groups.values():
            group.native.abort(member.farewell)
    member.changes.announce()
    return ends


def _free(member: Member) -> None:
    member.background.stop()
    for end in member.ends.values():
        if end.native.release(impatient=True):
            end.forget_all()
        else:
            _kept_forever.append(end)
    member.ends.clear()
    member.groups.clear()
    for region in member.regions.values():
        region.retire()
    member.worker.stop()
    for signal in member.watched.values():
        signal.set()
    member.daemon.close()
    member.recorder.unshare()
    member.changes.announce()


@atexit.register
def leave_all() -> None:
    for member in list(live):
        run(leave(member, None, process_exit.ending_failure()))


def _disown_all() -> None:
    for member in live:
        member.daemon.disown()
    _kept_forever.extend(live)
    live.clear()


os.register_at_fork(after_in_child=_disown_all)
