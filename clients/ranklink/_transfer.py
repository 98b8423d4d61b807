"""Seeing a native operation through: waiting, timing out, and saying why it failed."""

import time

from ranklink import _checks, _explain, _faults, _lanes, _native
from ranklink._end import End
from ranklink._member import Member
from ranklink._native import Code
from ranklink._steps import Signal, Steps, poll
from ranklink.errors import Error, StaleHandle
from ranklink.v1.diagnosis_pb2 import Wait

# Only a call that takes longer than this shows in the page, so quick ones pay nothing for it.
_SHOWN_AFTER = 0.02
# The background thread judges a hang-up well within this.
_VERDICT_SECONDS = 1.0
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
        collective: tuple[str, int] | None = None,
    ) -> None:
        """`collective` names and numbers the one that this is a step of."""
        self._member = member
        self._end = end
        self.pending = pending
        self._timeout = timeout
        self._collective = collective
        self._is_after_close = member.is_closed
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
        if error := (yield from self._until(time.monotonic(), deadline)):
            raise self._member.failed(error)
        return (yield from self._result())

    def finish(self, deadline: float | None = None) -> Steps[int | None]:
        """Waits as a blocking call does: however this ends, the buffer is the caller's again."""
        started = self.pending.started
        try:
            error = yield from self._until(started, deadline or started + self._limit())
        except GeneratorExit:
            self.pending.abandon(_faults.pack(self._interrupted()))
            raise
        except BaseException:
            yield from self._abandon(self._interrupted())
            raise
        if error:
            yield from self._abandon(error)
            if self.pending.failure() == (Code.STATED, _faults.pack(error)):
                raise self._member.failed(error)
        return (yield from self._result())

    def _limit(self) -> float:
        return self._member.options.transfer_timeout if self._timeout is None else self._timeout

    def _until(self, since: float, deadline: float) -> Steps[Error | None]:
        """Returns the Timeout, unless the operation has ended."""
        pending = self.pending
        if not pending.done():
            yield self, min(deadline, since + _SHOWN_AFTER)
        if pending.done():
            return None
        wait = self._describe()
        with self._member.waits.showing(wait, since, deadline):
            while not pending.done() and time.monotonic() < deadline:
                yield self, deadline
        if pending.done():
            return None
        waited = time.monotonic() - since
        error = yield from _explain.timeout(self._member, wait, since)
        return None if pending.done() else self._in_context(error, timed_out_after=waited)

    def _describe(self) -> Wait:
        pending, end = self.pending, self._end
        wait = Wait(peers=[pending.peer] if pending.peer != _ANY_SOURCE else [])
        if self._collective:
            wait.operation, wait.collective = self._collective
            return wait
        wait.operation = pending.operation
        wait.one_sided = pending.operation not in ("send", "recv", "wait")
        wait.detail = f"channel {end.info.name!r}" if end else f"tag {pending.tag}"
        if pending.operation == "wait":
            wait.detail += f", slot {pending.slot}"
        return wait

    def _abandon(self, error: Error) -> Steps[None]:
        broke = self.pending.abandon(_faults.pack(error))
        if broke and self._end and self.pending.operation.startswith("put"):
            yield from poll(self._end.native.is_released, time.monotonic() + _FENCE_SECONDS)

    def _result(self) -> Steps[int | None]:
        pending, member = self.pending, self._member
        failure = pending.failure()
        if failure is None:
            return pending.peer if pending.operation == "recv" and not self._end else None
        # A channel keeps its first failure, which is the peer's farewell if that came first.
        if self._is_after_close or failure == (Code.STATED, member.farewell):
            raise self._in_context(StaleHandle("the group is closed"))
        error = None
        if failure[0] is Code.HANGUP:
            end = self._end or member.lanes[pending.peer]
            yield from member.changes.until(lambda: end.error, time.monotonic() + _VERDICT_SECONDS)
            error = end.error
        error = error or member.unpack(failure, pending.peer)
        raise member.failed(self._in_context(error.reworded(str(error), reason=str(error))))

    def _operation(self) -> str:
        return self._collective[0] if self._collective else self.pending.operation

    def _interrupted(self) -> Error:
        rank = self._member.rank
        message = (
            f"the channel broke when rank {rank}'s {self._operation()} was interrupted half-way"
        )
        return StaleHandle(message, ranks=[rank])

    def _in_context(self, error: Error, timed_out_after: float | None = None) -> Error:
        member, pending, end = self._member, self.pending, self._end
        operation = self._operation()
        peer = None if pending.peer == _ANY_SOURCE else pending.peer
        tag: str | int
        if self._collective:
            tag = self._collective[1]
            call = f"{operation} {tag}"
        else:
            tag = end.info.tag if end else pending.tag
            whom = "any rank" if peer is None else f"rank {peer}"
            call = f"{operation} {_PREPOSITIONS.get(operation, 'from')} {whom}"
            call += f" on channel {end.info.name!r}" if end else f" with tag {tag}"
        how = "failed"
        if timed_out_after is not None:
            how = f"timed out after {round(timed_out_after, 1 if timed_out_after > 0.1 else 3)} s"
        return error.reworded(
            f"rank {member.rank} of job {member.name!r}: {call} {how}: {error}",
            job=member.name,
            group=member.name,
            rank=member.rank,
            peer=peer,
            peer_node=None if peer is None else _faults.node_of(member.roster, peer),
            operation=operation,
            tag=tag,
            waited=timed_out_after or time.monotonic() - pending.started,
        )
