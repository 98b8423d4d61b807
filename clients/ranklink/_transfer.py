"""Seeing a native operation through: waiting, timing out, and saying why it failed."""

import time

from ranklink import _checks, _faults, _lanes, _native
from ranklink._end import End
from ranklink._member import Member
from ranklink._native import Code
from ranklink._steps import Signal, Steps, poll
from ranklink.errors import Cause, Error, StaleHandle, Timeout

# A closed socket says only that the peer has gone. The daemon's word on why follows closely.
_VERDICT_SECONDS = 0.25
# A put that is given up may have bytes in flight. A live peer hangs up well within this.
_FENCE_SECONDS = 0.1
_ANY_SOURCE = -1
_PREPOSITIONS = {"send": "to", "put": "to", "put_batch": "to", "notify": "to", "wait": "for"}


class Transfer:
    """An operation on a channel's `end` or, with none, on the group's lanes."""

    def __init__(
        self,
        member: Member,
        end: End | None,
        pending: _native.Pending,
        timeout: float | None,
        operation: str | None = None,
    ) -> None:
        self._member = member
        self._end = end
        self.pending = pending
        self._timeout = timeout
        self._operation = operation
        if end is None and pending.peer not in member.lanes and pending.peer != _ANY_SOURCE:
            _lanes.ensure(member, pending.peer)

    def done(self) -> bool:
        return self.pending.done()

    def block(self, seconds: float) -> None:
        self.pending.wait(seconds)

    async def wait(self) -> None:
        signal = self._member.watched.setdefault(self.pending.id, Signal())
        if self.pending.watch():
            await signal.wait()
        else:
            self._member.watched.pop(self.pending.id, None)

    def join(self, timeout: float | None) -> Steps[int | None]:
        """Waits, and leaves the operation running if the wait fails."""
        deadline = _checks.deadline("wait", timeout, self._limit())
        if not (yield from self._until(deadline)):
            raise self._member.failed(self._timed_out())
        return (yield from self._result())

    def finish(self, deadline: float | None = None) -> Steps[int | None]:
        """Waits as a blocking call does: however this ends, the buffer is the caller's again."""
        try:
            if (yield from self._until(deadline or self.pending.started + self._limit())):
                return (yield from self._result())
            error = self._timed_out()
        except GeneratorExit:
            self.pending.abandon(_faults.pack(self.interrupted()))
            raise
        except BaseException:
            yield from self._abandon(self.interrupted())
            raise
        yield from self._abandon(error)
        if self.pending.failure() is None:
            return (yield from self._result())
        raise self._member.failed(error)

    def _limit(self) -> float:
        return self._member.options.transfer_timeout if self._timeout is None else self._timeout

    def _until(self, deadline: float) -> Steps[bool]:
        if not self.pending.done():
            yield self, deadline
        while not self.pending.done() and time.monotonic() < deadline:
            yield self, deadline
        return self.pending.done()

    def _abandon(self, error: Error) -> Steps[None]:
        broke = self.pending.abandon(_faults.pack(error))
        if broke and self._end and self.pending.operation.startswith("put"):
            yield from poll(self._end.native.is_released, time.monotonic() + _FENCE_SECONDS)

    def _result(self) -> Steps[int | None]:
        pending, member = self.pending, self._member
        failure = pending.failure()
        if failure is None:
            return pending.peer if pending.operation == "recv" and not self._end else None
        code, data = failure
        if code is Code.STATED and data == member.farewell:
            raise self._in_context(StaleHandle("the group is closed"))
        error = None
        if code is Code.HANGUP:
            error = yield from self._verdict()
        error = error or _faults.unpack(code, data, member.roster, member.rank, pending.peer)
        raise member.failed(self._in_context(error))

    def _verdict(self) -> Steps[Error | None]:
        member = self._member
        end = self._end or member.lanes[self.pending.peer]
        if not end.hung_up_at:
            end.hung_up_at = time.monotonic()
        yield from member.changes.until(
            lambda: end.error or not member.is_attached, end.hung_up_at + _VERDICT_SECONDS
        )
        return end.error

    def interrupted(self) -> Error:
        rank, operation = self._member.rank, self._operation or self.pending.operation
        message = f"the channel broke when rank {rank}'s {operation} was interrupted half-way"
        return StaleHandle(message, ranks=[rank])

    def _timed_out(self) -> Error:
        member, peer = self._member, self.pending.peer
        if peer == _ANY_SOURCE:
            others = [r for r in range(member.size) if r != member.rank and r not in member.gone]
            error: Error = Timeout("no rank has sent such a message", ranks=others)
        else:
            error = member.blame(Timeout, Cause.NOT_CALLING, peer, "has not made the matching call")
        return self._in_context(error, timed_out=True)

    def _in_context(self, error: Error, *, timed_out: bool = False) -> Error:
        member, pending, end = self._member, self.pending, self._end
        operation = self._operation or pending.operation
        waited = time.monotonic() - pending.started
        peer = None if pending.peer == _ANY_SOURCE else pending.peer
        tag = end.info.tag if end else None if self._operation else pending.tag
        call = operation
        if not self._operation:
            whom = "any rank" if peer is None else f"rank {peer}"
            call += f" {_PREPOSITIONS.get(operation, 'from')} {whom}"
            call += f" on channel {end.info.name!r}" if end else f" with tag {tag}"
        how = f"timed out after {waited:.1f} s" if timed_out else "failed"
        return error.reworded(
            f"rank {member.rank} of job {member.name!r}: {call} {how}: {error}",
            job=member.name,
            group=member.name,
            rank=member.rank,
            peer=peer,
            operation=operation,
            tag=tag,
            waited=waited,
        )
