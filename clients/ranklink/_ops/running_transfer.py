"""Waiting for a request that has started, timing it out, and saying why it failed."""

import math
import time
from typing import NamedTuple

from ranklink import _native
from ranklink._async.steps import Signal, Steps, poll
from ranklink._base import checks, faults
from ranklink._channels.end import End
from ranklink._lifecycle.member import Member
from ranklink._native import Code
from ranklink._ops.communicator import Communicator
from ranklink.errors import Error, StaleHandle
from ranklink.v1.diagnosis_pb2 import Wait

# Only a call that takes longer than this shows in the page, so quick ones pay nothing for it.
_SHOWN_AFTER = 0.02
# An abandoned put may have bytes in flight until the peer hangs up, which takes less than this.
_FENCE_SECONDS = 0.1
_STREAM_SECONDS = 0.1
_ANY_SOURCE = -1
_PREPOSITIONS = {"send": "to", "put": "to", "put_batch": "to", "notify": "to", "wait": "for"}


class Subject(NamedTuple):
    """How an error message names a request."""

    words: str
    tag: str | int
    peer: int | None


class Transfer:
    """A request on a channel's `end` or, with none, in a `group`. It is a `Waitable` too."""

    _has_timed_out = False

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
        self._is_after_close = member.runtime.is_closed
        if group and pending.peer not in group.connected:
            if pending.peer != _ANY_SOURCE:
                member.default_channels.ensure([pending.peer])
            elif pending.operation == "recv":
                group.connect_all()

    def done(self) -> bool:
        is_done = self.pending.done()
        if is_done and self._has_timed_out and not self.pending.failure():
            self._member.failures.mark_arrived(self.pending.id)
        return is_done

    def block(self, seconds: float) -> None:
        self.pending.wait(seconds)

    async def wait(self, deadline: float) -> None:
        signal = self._member.completions.watch(self.pending.id, Signal())
        if self.pending.watch():
            await signal.wait(deadline)
        else:
            # Another task may be waiting for the same operation.
            self._member.completions.complete(self.pending.id)

    def join(self, timeout: float | None) -> Steps[int | None]:
        """Waits, and leaves the operation running if the wait fails."""
        deadline = checks.deadline("wait", timeout, self._limit())
        if error := (yield from self._until(time.monotonic(), deadline)):
            failures = self._member.failures
            raise failures.mark_overdue(self.pending.id, failures.record(error))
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
                raise self._member.failures.record(error)
        return (yield from self._result())

    def _limit(self) -> float:
        return self._member.job.transfer_timeout if self._timeout is None else self._timeout

    def _until(self, since: float, deadline: float) -> Steps[Error | None]:
        """Returns the Timeout, unless the operation has ended."""
        pending = self.pending
        if not pending.done():
            yield self, min(deadline, since + _SHOWN_AFTER)
        # While its own device holds it up, this rank waits for no peer, and the page shows nothing.
        while pending.awaits_stream():
            if (now := time.monotonic()) >= deadline:
                self._has_timed_out = True
                return self._in_context(self._member.stager.busy_stream(), now - since)
            yield self, min(deadline, now + _STREAM_SECONDS)
        if pending.done():
            return None
        while True:
            wait = self._describe()
            with self._member.page.showing(wait, since, deadline):
                while not pending.done() and (now := time.monotonic()) < deadline:
                    yield self, min(deadline, now + self._refresh_seconds())
                    if time.monotonic() < deadline and self._describe() != wait:
                        break
                else:
                    break
        if pending.done():
            return None
        self._has_timed_out, waited = True, time.monotonic() - since
        error = yield from self._member.timeouts.explain(self._describe(), since)
        return None if pending.done() else self._in_context(error, timed_out_after=waited)

    def _refresh_seconds(self) -> float:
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
                member.failures.mark_arrived(pending.id)
            return (
                self._group.rank_in_group(pending.peer)
                if self._group and pending.operation == "recv"
                else None
            )
        # A channel keeps its first failure, which is the peer's goodbye if that came first.
        if self._is_after_close or failure == (Code.STATED, member.runtime.goodbye):
            raise self._in_context(StaleHandle("the group is closed"))
        error = yield from member.dead_peers.explain(failure, pending.peer, self._end)
        error = self._in_context(error.reworded(str(error), reason=str(error)))
        raise member.failures.record(
            error, in_subgroup=bool(self._group and not self._group.is_job)
        )

    def _subject(self) -> Subject:
        pending, end, operation = self.pending, self._end, self.pending.operation
        peer = None if pending.peer == _ANY_SOURCE else pending.peer
        whom = "any rank" if peer is None else f"rank {peer}"
        words = f"{operation} {_PREPOSITIONS.get(operation, 'from')} {whom}"
        if end:
            return Subject(f"{words} on channel {end.info.name!r}", end.info.tag, peer)
        return Subject(f"{words} with tag {pending.tag}", pending.tag, peer)

    def _interrupted(self) -> Error:
        rank, operation = self._member.job.rank, self.pending.operation
        broken = "group" if self._group and not self._group.is_first else "channel"
        message = f"the {broken} broke when rank {rank}'s {operation} was interrupted half-way"
        return StaleHandle(message, ranks=[rank])

    def _in_context(self, error: Error, timed_out_after: float | None = None) -> Error:
        job, pending = self._member.job, self.pending
        call, tag, peer = self._subject()
        if self._group and not self._group.is_job:
            call += f" in group {self._group.name!r}"
        how = "failed"
        if timed_out_after is not None:
            how = f"timed out after {round(timed_out_after, 1 if timed_out_after > 0.1 else 3)} s"
        return error.reworded(
            f"rank {job.rank} of job {job.name!r}: {call} {how}: {error}",
            job=job.name,
            group=self._group.name if self._group else job.name,
            rank=job.rank,
            peer=peer,
            peer_node=None if peer is None else job.node_of(peer),
            operation=pending.operation,
            tag=tag,
            waited=timed_out_after or time.monotonic() - pending.started,
        )
