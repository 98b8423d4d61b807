"""What a `Work` waits for when its call was recorded in a plan, and not started."""

from ranklink._async.steps import Steps
from ranklink._ops.communicator import Communicator


class RecordedCollective:
    """A replay ends each collective before the next call, so a wait has nothing to record."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._recording = communicator.recording

    def done(self) -> bool:
        return self._communicator.recording is not self._recording

    def join(self, timeout: float | None) -> Steps[None]:
        yield from ()


class RecordedMessage(RecordedCollective):
    """The send or receive that was recorded last. A wait for it is recorded too."""

    def __init__(self, communicator: Communicator) -> None:
        super().__init__(communicator)
        self._index = self._recording.length - 1 if self._recording else 0

    def join(self, timeout: float | None) -> Steps[None]:
        if self._recording and not self.done():
            self._recording.add_wait(self._index)
        yield from ()
