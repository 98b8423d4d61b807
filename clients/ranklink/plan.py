"""Graph mode: calls that are recorded once, and replayed."""

import time
from types import TracebackType
from typing import Any, Self

from ranklink import _native
from ranklink._async.steps import Steps, run
from ranklink._ops.communicator import Communicator
from ranklink._ops.running_collective import Collective
from ranklink.errors import InvalidArgument, StaleHandle
from ranklink.v1.diagnosis_pb2 import Wait
from ranklink.work import Work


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
        communicator.capture(self._recording)

    def _end(self, raised: BaseException | None) -> Steps[None]:
        communicator, member = self._communicator, self._communicator.member
        communicator.capture(None)
        if raised:
            return
        scratch = bytearray(self.scratch_bytes) if self._scratch is None else self._scratch
        self._recording.use_scratch(scratch)
        peers, started, runtime = set(self._recording.peers), time.monotonic(), member.runtime
        member.default_channels.ensure(peers)

        def missing() -> list[int]:
            """A channel that has failed is left for `run` to report."""
            unconnected = (peer for peer in peers if peer not in communicator.connected)
            return [p for p in unconnected if not runtime.worker.default_channel(p).failure()]

        deadline = member.job.setup_deadline("capture", None)
        if not (yield from runtime.changes.until(lambda: not missing(), deadline)):
            wait = Wait(operation="capture", peers=missing(), one_sided=True)
            error = yield from member.timeouts.explain(wait, started)
            raise member.failures.record_setup(error, "capture", started)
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
    """The calls that `Group.capture` has recorded. It keeps their buffers alive."""

    def __enter__(self) -> Self:
        self._begin()
        return self

    def __exit__(
        self, kind: type | None, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run(self._end(raised))

    def run(self, *, timeout: float | None = None, async_op: bool = False) -> Any:
        """Replays the calls in order, on what the buffers hold now, in one native call.

        Other ranks may replay a plan, or make the same calls directly.
        """
        if collective := self._start(timeout, async_op):
            return Work(collective) if async_op else run(collective.finish())
        return None
