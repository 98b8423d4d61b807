"""Leaving a job. A rank's goodbye is the error that its peers' calls then raise."""

import os
import threading
import time
from contextlib import suppress

from ranklink._async.steps import Steps, poll, run
from ranklink._base import faults
from ranklink._channels.end import End
from ranklink._diagnosis.page import MAX_PEERS, shown_peers
from ranklink._lifecycle import process_exit
from ranklink._lifecycle.member import Member
from ranklink.errors import Cause, Error, PeerLost, StaleHandle
from ranklink.v1.diagnosis_pb2 import Wait
from ranklink.v1.job_pb2 import LeaveRequest, LeaveResponse
from ranklink.v1.types_pb2 import Fault

# A rank that leaves on an exception is not kept waiting for peers that may never receive.
_AFTER_FAILURE_SECONDS = 0.1
# Long enough for a daemon to restart.
_LEAVE_SECONDS = 3.0
# With at most this many bytes of message, a goodbye fits in the page.
_MAX_MESSAGE_LENGTH = 2000
_PASSED_ON = " left after that"

_members: list[Member] = []
_joined = threading.Event()
# Memory that a frozen peer may yet write to, and objects that a forked child must not finalize.
_kept_forever: list[object] = []


def members() -> list[Member]:
    """This process's ranks that have not left, oldest first."""
    return _members.copy()


def has_joined() -> bool:
    """Whether this process, or the one that it was forked from, has ever been in a job."""
    return _joined.is_set()


def at_exit(member: Member) -> None:
    """Has the rank leave when its process ends, unless it has left by then."""
    _members.append(member)
    _joined.set()
    process_exit.when_a_worker_ends(leave_all)


def leave_all() -> None:
    for member in members():
        run(leave(member, None, process_exit.ending_failure()))


def leave(member: Member, timeout: float | None, raised: BaseException | None) -> Steps[None]:
    """`raised` is the exception that the rank is leaving with, if any."""
    if member not in _members:
        return
    session, deadline = member.session, member.job.setup_deadline("close", timeout)
    if not faults.is_failure(raised):
        raised = None
    if raised:
        deadline = min(deadline, time.monotonic() + _AFTER_FAILURE_SECONDS)
    _members.remove(member)
    goodbye = _goodbye(member, raised)
    has_told_daemon = False
    try:
        yield from _finish_sends(member, deadline)
        for end in _close_channels(member, goodbye):
            if end.is_open:
                yield from member.channels.release(end, deadline)
        # A daemon that is only slow or stopped reads the page when it sees the process end.
        member.page.show_goodbye(_shortened(goodbye))
        if not session.is_attached:
            # The next daemon may look for the file before this rank has found that daemon.
            _write_goodbye(member, goodbye)
        request = LeaveRequest(lease=session.lease, fault=faults.to_wire(goodbye))
        with suppress(Error):
            yield from session.call(request, LeaveResponse, time.monotonic() + _LEAVE_SECONDS)
            has_told_daemon = True
    finally:
        _close_channels(member, goodbye)
        if not has_told_daemon:
            member.page.show_goodbye(_shortened(goodbye))
            _write_goodbye(member, goodbye)
        _free(member)


def _goodbye(member: Member, raised: BaseException | None) -> Error:
    job, cause = member.job, member.failures.first_cause()
    if cause is None and isinstance(raised, Error):
        cause = raised.reworded(str(raised))
        cause.ranks = raised.details.get("job_ranks", raised.ranks)
    if cause:
        reason = str(faults.without_context(cause))
        suffix = "" if reason.endswith(_PASSED_ON) else f"; rank {job.rank}{_PASSED_ON}"
        return cause.reworded(reason + suffix)
    after = f" after {type(raised).__name__}: {raised}".rstrip(": ") if raised else ""
    return job.blame(PeerLost, Cause.LEFT, job.rank, f"has left the job{after}")


def _shortened(goodbye: Error) -> Fault:
    fault = faults.to_wire(goodbye)
    fault.message = fault.message.encode()[:_MAX_MESSAGE_LENGTH].decode(errors="ignore")
    del fault.ranks[MAX_PEERS:]
    return fault


def _write_goodbye(member: Member, goodbye: Error) -> None:
    """Tells a daemon that starts later that the rank did not die, if the directory allows it."""
    job, run_dir = member.job, member.session.daemon.run_dir
    ticket = job.replacement_ticket(job.rank)
    path = run_dir.path / f"goodbyes/{job.roster.generation}{ticket}-{job.rank}"
    with suppress(OSError), path.open("xb") as file:
        # The daemon may be another user.
        os.fchmod(file.fileno(), 0o644)
        file.write(_shortened(goodbye).SerializeToString())


def _finish_sends(member: Member, deadline: float) -> Steps[None]:
    def have_finished() -> bool:
        if any(group.native.is_busy() for group in member.groups):
            return False
        with member.runtime.lock:
            requested = member.default_channels.requested()
            natives = list(map(member.runtime.worker.default_channel, requested))
            natives += (end.native for end in member.channels.ends() if end.is_open)
        return not any(native.is_sending() for native in natives)

    if not have_finished():
        with member.runtime.lock:
            peers = [end.info.peer for end in member.channels.ends() if end.native.is_sending()]
        wait = Wait(operation="close", peers=shown_peers(peers), detail="sends are pending")
        with member.page.showing(wait, time.monotonic(), deadline):
            yield from poll(have_finished, deadline)


def _close_channels(member: Member, goodbye: Error) -> list[End]:
    runtime, fault = member.runtime, faults.pack(goodbye)
    with runtime.changing():
        runtime.close(fault)
        ends = list(member.channels.ends())
        for end in ends:
            end.fail(StaleHandle("the group is closed"))
            end.native.close(fault)
        runtime.worker.close_default_channels(fault)
        for group in member.groups:
            group.native.abort(fault)
    return ends


def _free(member: Member) -> None:
    member.runtime.background.stop()
    member.stager.stop()
    for end in member.channels.ends():
        if end.native.release(impatient=True):
            end.forget_all()
        else:
            _kept_forever.append(end)
    member.handshakes.free_all_paths()
    member.channels.clear()
    member.groups.clear()
    member.regions.close_all()
    member.runtime.worker.stop()
    for driver in member.options.drivers.values():
        driver.close()
    member.completions.wake_all()
    member.session.daemon.close()
    member.page.recorder.unshare()
    member.runtime.changes.announce()


def _disown_all() -> None:
    for member in _members:
        member.session.daemon.disown()
    _kept_forever.extend(_members)
    _members.clear()


os.register_at_fork(after_in_child=_disown_all)
