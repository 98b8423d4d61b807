"""Seeing a collective through."""

from ranklink import _native
from ranklink._async.steps import Steps
from ranklink._ops.communicator import Communicator
from ranklink._ops.transfer import Subject, Transfer
from ranklink.errors import Error
from ranklink.v1.diagnosis_pb2 import Wait

# A collective waits for different ranks as it goes on. The more calls wait, the less often each
# looks, so that together they take little CPU.
_REDESCRIBE_SECONDS = 0.25
_SECONDS_PER_WAIT = 0.01


class Collective(Transfer):
    def __init__(
        self, communicator: Communicator, pending: _native.Pending, timeout: float | None
    ) -> None:
        super().__init__(communicator.member, None, pending, timeout, communicator)
        self._communicator = communicator
        communicator.show_while_running()

    def _description_lasts(self) -> float:
        return max(_REDESCRIBE_SECONDS, _SECONDS_PER_WAIT * len(self._member.watched))

    def _describe(self) -> Wait:
        return self._communicator.describe(self.pending.operation, self.pending.tag)

    def _subject(self) -> Subject:
        operation, number = self.pending.operation, self.pending.tag
        return Subject("a plan" if operation == "run" else f"{operation} {number}", number, None)

    def _abandon(self, error: Error) -> Steps[None]:
        if not self.done():
            self._communicator.fail(error)
        yield from ()
