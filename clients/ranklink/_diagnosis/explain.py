"""Finds out who is to blame for a time-out or a hang-up."""

import time
from itertools import islice

from ranklink._async.steps import Steps
from ranklink._channels.end import End
from ranklink._daemon.connection import Disconnected, daemon_down
from ranklink._native import Code
from ranklink._session.member import Member
from ranklink.errors import Cause, Error, Timeout
from ranklink.v1.diagnosis_pb2 import Wait
from ranklink.v1.node_pb2 import DiagnoseRequest, DiagnoseResponse

# A shorter time-out is a poll, and not worth a question to every node.
_SHORTEST_EXPLAINED = 0.1
_PATIENCE = 1.2
_ANSWER_GRACE = 0.3
_MOST_RANKS = 128
# The background thread judges a hang-up well within this.
_VERDICT_SECONDS = 2.0


def diagnose(member: Member, wait: Wait, patience: float) -> Steps[DiagnoseResponse | None]:
    """None if the daemon does not answer. This does not wait for it to come back."""
    if not member.is_attached:
        return None
    request = DiagnoseRequest(lease=member.lease, wait=wait)
    deadline = time.monotonic() + patience
    try:
        return (yield from member.daemon.call(request, DiagnoseResponse, deadline, _ANSWER_GRACE))
    except (Error, Disconnected):
        return None


def timeout(member: Member, wait: Wait, since: float) -> Steps[Error]:
    wait.seconds = time.monotonic() - since
    if wait.seconds < _SHORTEST_EXPLAINED:
        return _unexplained(member, wait, Cause.NOT_CALLING, "has not made the matching call yet")
    diagnosis = yield from diagnose(member, wait, _PATIENCE)
    if diagnosis is None:
        down = daemon_down(member.daemon.place, "is not answering, so it cannot say why")
        return _unexplained(member, wait, Cause.DAEMON_DOWN, f"has not answered, and {down}")
    if diagnosis.HasField("fault"):
        return Error.from_fault(diagnosis.fault)
    return _unexplained(member, wait, Cause.NOT_CALLING, "has not made the matching call")


def failure(member: Member, native: tuple[Code, bytes], peer: int, end: End | None) -> Steps[Error]:
    if native[0] is Code.HANGUP and end:
        yield from member.changes.until(lambda: end.error, time.monotonic() + _VERDICT_SECONDS)
        if end.error:
            return end.error
    return member.unpack(native, peer)


def _unexplained(member: Member, wait: Wait, cause: Cause, deed: str) -> Error:
    others = (r for r in range(member.size) if r != member.rank and r not in member.gone)
    ranks = list(wait.peers or islice(others, _MOST_RANKS))
    if not ranks:
        return Timeout("there is no other rank to hear from", cause=cause)
    error = member.blame(Timeout, cause, ranks[0], deed)
    error.ranks = ranks
    return error
