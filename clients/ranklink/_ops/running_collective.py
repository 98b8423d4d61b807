"""Waiting for a collective that has started."""

from ranklink import _native
from ranklink._async.steps import Steps
from ranklink._ops.communicator import Communicator
from ranklink._ops.running_transfer import Subject, Transfer
from ranklink.errors import Error
from ranklink.v1.diagnosis_pb2 import Wait

# A collective waits for different ranks as it goes on, so its entry on the page is refreshed.
# The more calls are waiting, the less often, so that together they take little CPU.
_REFRESH_SECONDS = 0.25
_SECONDS_PER_WAIT = 0.01


class Collective(Transfer):
    def __init__(
        self, communicator: Communicator, pending: _native.Pending, timeout: float | None
    ) -> None:
        super().__init__(communicator.member, None, pending, timeout, communicator)
        self._communicator = communicator
        communicator.show_while_running()

    def _refresh_seconds(self) -> float:
        return max(_REFRESH_SECONDS, _SECONDS_PER_WAIT * len(self._member.completions))

    def _describe(self) -> Wait:
        return self._communicator.describe(self.pending.operation, self.pending.tag)

    def _subject(self) -> Subject:
        operation, number = self.pending.operation, self.pending.tag
        return Subject("a plan" if operation == "run" else f"{operation} {number}", number, None)

    def _abandon(self, error: Error) -> Steps[None]:
        if not self.done():
            self._communicator.fail(error)
        yield from ()
