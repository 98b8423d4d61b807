"""Graph mode: calls that are recorded once, and replayed."""

import time
from types import TracebackType
from typing import Any, Self

from ranklink import _native
from ranklink._async.steps import Steps, run
from ranklink._channels import default_channels
from ranklink._diagnosis import explain
from ranklink._ops.collective import Collective
from ranklink._ops.communicator import Communicator
from ranklink.errors import InvalidArgument, StaleHandle
from ranklink.v1.diagnosis_pb2 import Wait
from ranklink.work import Work


class Recorded:
    """Stands for a call that was recorded with `async_op`.

    A replay ends a collective before it goes on, so a wait for one has nothing to record.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._recording = communicator.recording

    def done(self) -> bool:
        return self._communicator.recording is not self._recording

    def join(self, timeout: float | None) -> Steps[None]:
        yield from ()


class RecordedMessage(Recorded):
    """Stands for the call that was recorded last."""

    def __init__(self, communicator: Communicator) -> None:
        super().__init__(communicator)
        self._task = self._recording.length - 1 if self._recording else 0

    def join(self, timeout: float | None) -> Steps[None]:
        if self._recording and not self.done():
            self._recording.add_wait(self._task)
        yield from ()


class BasePlan:
    def __init__(self, communicator: Communicator, scratch: object) -> None:
        self._communicator = communicator
        self._scratch = scratch
        self._recording = _native.Recording()
        self._is_ready = False
        self._is_used = False

    @property
    def scratch_bytes(self) -> int:
        """The scratch memory that the calls recorded so far need."""
        return self._recording.scratch_bytes

    def _begin(self) -> None:
        communicator = self._communicator
        communicator.check("capture")
        if communicator.recording or self._is_used:
            raise InvalidArgument(
                "capture: this group is recording already, or this plan has been; "
                "end that `with` block, and call capture() again"
            )
        self._is_used = True
        communicator.recording = self._recording
        communicator.native.capture(self._recording)

    def _end(self, raised: BaseException | None) -> Steps[None]:
        communicator, member = self._communicator, self._communicator.member
        communicator.recording = None
        communicator.native.capture(None)
        if raised:
            return
        scratch = bytearray(self.scratch_bytes) if self._scratch is None else self._scratch
        self._recording.use_scratch(scratch)
        peers, started = set(self._recording.peers), time.monotonic()
        default_channels.ensure(member, *peers)

        def missing() -> list[int]:
            """A lane that has failed is left for run() to report."""
            return [
                p
                for p in peers
                if p not in member.lanes and not member.worker.default_channel(p).failure()
            ]

        deadline = member.setup_deadline("capture", None)
        if not (yield from member.changes.until(lambda: not missing(), deadline)):
            wait = Wait(operation="capture", peers=missing(), one_sided=True)
            error = yield from explain.timeout(member, wait, started)
            raise member.in_context(error, "capture", started)
        self._is_ready = True

    def _start(self, timeout: float | None, async_op: bool) -> Collective | None:
        if not self._is_ready or self._communicator.recording:
            raise StaleHandle(
                "run: this plan's capture has failed, or its group is recording; "
                "run it after a `with group.capture()` block has ended well"
            )
        pending = self._communicator.native.replay(self._recording, timeout, async_op)
        return Collective(self._communicator, pending, timeout) if pending else None


class Plan(BasePlan):
    """Made by `group.capture()`. It keeps the recorded buffers alive."""

    def __enter__(self) -> Self:
        self._begin()
        return self

    def __exit__(
        self, kind: type | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run(self._end(raised))

    def run(self, *, timeout: float | None = None, async_op: bool = False) -> Any:
        """Makes the recorded calls again, in order, on what the buffers hold now."""
        if collective := self._start(timeout, async_op):
            return Work(collective) if async_op else run(collective.finish())
        return None
