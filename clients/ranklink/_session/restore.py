"""Telling a daemon that has restarted what this rank holds."""

import time
from contextlib import suppress

from ranklink._async.steps import Steps, pause
from ranklink._channels.end import End
from ranklink._daemon import connection
from ranklink._daemon.connection import Disconnected
from ranklink._session.member import Member
from ranklink.errors import Cause, Error, PeerLost, Timeout, Unavailable
from ranklink.v1.job_pb2 import Departure, RestoreRequest, RestoreResponse
from ranklink.v1.types_pb2 import Fault

# Tries go on for as long as the group is open. Calls that wait for them have their own deadlines.
_TRY_SECONDS = 30.0
_FAILED_TRY_PAUSE = 1.0


def reconnect(member: Member) -> Steps[None]:
    """Raises an Error if the daemon will not have the rank back."""
    while not member.is_attached:
        try:
            with suppress(Disconnected, Timeout):
                yield from _try(member, time.monotonic() + _TRY_SECONDS)
        except Unavailable:
            yield from pause(_FAILED_TRY_PAUSE)


def _try(member: Member, deadline: float) -> Steps[None]:
    daemon = yield from connection.connect(member.daemon.place, deadline, member.background)
    try:
        daemon.show_page(member.recorder)
        yield from daemon.call(_holdings(member), RestoreResponse, deadline)
        daemon, member.daemon = member.daemon, daemon
        member.is_attached = True
    finally:
        daemon.close()


def _holdings(member: Member) -> RestoreRequest:
    request = RestoreRequest(
        lease=member.lease, roster=member.roster, rank=member.rank, secret=member.options.secret
    )
    with member.lock:
        gone = dict(member.gone)
        for end in list(member.ends.values()):
            if farewell := _farewell(member, end):
                gone.setdefault(end.info.peer, farewell)
            if end.error:
                end.is_listed = False
                member.discard(end)
            else:
                request.channels.append(end.describe())
    request.departures.extend(
        Departure(rank=rank, fault=Fault(**error.fault_fields())) for rank, error in gone.items()
    )
    return request


def _farewell(member: Member, end: End) -> Error | None:
    """A peer that left while the daemon was down could say so only on its channels."""
    peer = end.info.peer
    failure = end.native.failure() if end.is_open else None
    error = failure and member.unpack(failure, peer)
    is_farewell = isinstance(error, PeerLost) and (error.cause, error.ranks) == (Cause.LEFT, [peer])
    return error if is_farewell else None
