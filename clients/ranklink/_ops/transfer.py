"""Seeing a native operation through: waiting, timing out, and saying why it failed."""

import math
import time
from typing import NamedTuple

from ranklink import _native
from ranklink._async.steps import Signal, Steps, poll
from ranklink._base import checks, faults
from ranklink._channels import default_channels
from ranklink._channels.end import End
from ranklink._diagnosis import explain
from ranklink._native import Code
from ranklink._ops.communicator import Communicator
from ranklink._session.member import Member
from ranklink.errors import Error, StaleHandle
from ranklink.v1.diagnosis_pb2 import Wait

# Only a call that takes longer than this shows in the page, so quick ones pay nothing for it.
_SHOWN_AFTER = 0.02
# A put that is given up may have bytes in flight. A live peer hangs up well within this.
_FENCE_SECONDS = 0.1
_ANY_SOURCE = -1
_PREPOSITIONS = {"send": "to", "put": "to", "put_batch": "to", "notify": "to", "wait": "for"}


class Subject(NamedTuple):
    """How an error speaks of an operation."""

    words: str
    tag: str | int
    peer: int | None


class Transfer:
    """An operation on a channel's `end` or, with none, in a `group`."""

    def __init__(
        self,
        member: Member,
        end: End | None,
        pending: _native.Pending,
        timeout: float | None,
        group: Communicator | None = None,
    ) -> None:
        self._member = member
        self._end = end
        self.pending = pending
        self._timeout = timeout
        self._group = group
        self._is_after_close = member.is_closed
        self._has_timed_out = False
        if group and pending.peer not in member.lanes:
            if pending.peer != _ANY_SOURCE:
                default_channels.ensure(member, pending.peer)
            elif pending.operation == "recv":
                group.hear_of_closes()

    def done(self) -> bool:
        is_done = self.pending.done()
        if is_done and self._has_timed_out and not self.pending.failure():
            self._member.arrived(self.pending.id)
        return is_done

    def block(self, seconds: float) -> None:
        self.pending.wait(seconds)

    async def wait(self, deadline: float) -> None:
        signal = self._member.watched.setdefault(self.pending.id, Signal())
        if self.pending.watch():
            await signal.wait(deadline)
        else:
            # Another task may be waiting for the same operation.
            self._member.watched.pop(self.pending.id, None)
            signal.set()

    def join(self, timeout: float | None) -> Steps[int | None]:
        """Waits, and leaves the operation running if the wait fails."""
        deadline = checks.deadline("wait", timeout, self._limit())
        if error := (yield from self._until(time.monotonic(), deadline)):
            raise self._member.timed_out(self.pending.id, self._member.failed(error))
        return (yield from self._result())

    def finish(self, deadline: float | None = None) -> Steps[int | None]:
        """Waits as a blocking call does: however this ends, the buffer is the caller's again."""
        started = self.pending.started
        try:
            error = yield from self._until(started, deadline or started + self._limit())
        except GeneratorExit:
            self.pending.abandon(faults.pack(self._interrupted()))
            raise
        except BaseException:
            yield from self._abandon(self._interrupted())
            raise
        if error:
            yield from self._abandon(error)
            if self.pending.failure() == (Code.STATED, faults.pack(error)):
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
        while True:
            wait = self._describe()
            with self._member.waits.showing(wait, since, deadline):
                while not pending.done() and (now := time.monotonic()) < deadline:
                    yield self, min(deadline, now + self._description_lasts())
                    if time.monotonic() < deadline and self._describe() != wait:
                        break
                else:
                    break
        if pending.done():
            return None
        self._has_timed_out, waited = True, time.monotonic() - since
        error = yield from explain.timeout(self._member, self._describe(), since)
        return None if pending.done() else self._in_context(error, timed_out_after=waited)

    def _description_lasts(self) -> float:
        return math.inf

    def _describe(self) -> Wait:
        pending, end = self.pending, self._end
        wait = Wait(peers=[pending.peer] if pending.peer != _ANY_SOURCE else [])
        wait.operation = pending.operation
        wait.one_sided = pending.operation not in ("send", "recv", "wait")
        wait.detail = f"channel {end.info.name!r}" if end else f"tag {pending.tag}"
        if self._group and not self._group.is_job:
            wait.detail += f", group {self._group.name!r}"
        if pending.operation == "wait":
            wait.detail += f", slot {pending.slot}"
        return wait

    def _abandon(self, error: Error) -> Steps[None]:
        broke = self.pending.abandon(faults.pack(error))
        if broke and self._end and self.pending.operation.startswith("put"):
            yield from poll(self._end.native.is_released, time.monotonic() + _FENCE_SECONDS)

    def _result(self) -> Steps[int | None]:
        pending, member = self.pending, self._member
        failure = pending.failure()
        if failure is None:
            if self._has_timed_out:
                member.arrived(pending.id)
            return (
                self._group.place_of(pending.peer)
                if self._group and pending.operation == "recv"
                else None
            )
        # A channel keeps its first failure, which is the peer's farewell if that came first.
        if self._is_after_close or failure == (Code.STATED, member.farewell):
            raise self._in_context(StaleHandle("the group is closed"))
        end = self._end or member.lanes.get(pending.peer)
        error = yield from explain.failure(member, failure, pending.peer, end)
        error = self._in_context(error.reworded(str(error), reason=str(error)))
        raise member.failed(error, in_subgroup=bool(self._group and not self._group.is_job))

    def _subject(self) -> Subject:
        pending, end, operation = self.pending, self._end, self.pending.operation
        peer = None if pending.peer == _ANY_SOURCE else pending.peer
        whom = "any rank" if peer is None else f"rank {peer}"
        words = f"{operation} {_PREPOSITIONS.get(operation, 'from')} {whom}"
        if end:
            return Subject(f"{words} on channel {end.info.name!r}", end.info.tag, peer)
        return Subject(f"{words} with tag {pending.tag}", pending.tag, peer)

    def _interrupted(self) -> Error:
        rank, operation = self._member.rank, self.pending.operation
        broken = "group" if self._group and not self._group.is_job else "channel"
        message = f"the {broken} broke when rank {rank}'s {operation} was interrupted half-way"
        return StaleHandle(message, ranks=[rank])

    def _in_context(self, error: Error, timed_out_after: float | None = None) -> Error:
        member, pending = self._member, self.pending
        call, tag, peer = self._subject()
        if self._group and not self._group.is_job:
            call += f" in group {self._group.name!r}"
        how = "failed"
        if timed_out_after is not None:
            how = f"timed out after {round(timed_out_after, 1 if timed_out_after > 0.1 else 3)} s"
        return error.reworded(
            f"rank {member.rank} of job {member.name!r}: {call} {how}: {error}",
            job=member.name,
            group=self._group.name if self._group else member.name,
            rank=member.rank,
            peer=peer,
            peer_node=None if peer is None else faults.node_of(member.roster, peer),
            operation=pending.operation,
            tag=tag,
            waited=timed_out_after or time.monotonic() - pending.started,
        )
