"""A rank's staged path. Its pinned pool and its thread start with the first device buffer."""

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ranklink import _native
from ranklink._async.steps import Steps, poll
from ranklink._base import faults
from ranklink._state.job import Job
from ranklink._state.runtime import Runtime
from ranklink.errors import Cause, Error, StaleHandle, Timeout, Unavailable

if TYPE_CHECKING:
    from ranklink._device.streams import StreamThread

_STOP_SECONDS = 5.0


class Stager:
    """The native module calls `follow_streams` and `fault_of`."""

    def __init__(self, job: Job, runtime: Runtime, pool_bytes: int) -> None:
        self._job = job
        self._pool_bytes = pool_bytes
        self._copier = _native.Copier(runtime.worker, self)
        self._lock = threading.Lock()
        self._thread: StreamThread | None = None

    def follow_streams(self, devices: Iterable[Any]) -> _native.StreamWork | None:
        """The work on this thread's current streams, which a call must follow. None if idle.

        A device's error is returned as failed work, so that the call tells the peers of it.
        """
        try:
            return (self._thread or self._start()).follow(devices)
        except (RuntimeError, MemoryError) as error:
            work = _native.StreamWork()
            work.finish(self.fault_of(error))
            return work

    def await_streams(self, devices: Iterable[Any], deadline: float) -> Steps[None]:
        """For regions: a peer may touch them as soon as they are published."""
        if not (devices := set(devices) - {None}) or not (work := self.follow_streams(devices)):
            return
        if not (yield from poll(work.done, deadline)):
            raise self.busy_stream()
        if failure := work.failure():
            raise self._job.error_of(failure, self._job.rank)

    def set_region_devices(self, devices: Iterable[Any]) -> None:
        self._copier.set_region_devices(list(devices))

    def fault_of(self, error: Exception) -> bytes:
        reason = str(error).strip().partition("\n")[0]
        problem = f"cannot use its device: {type(error).__name__}: {reason}"
        if not self._thread:
            problem += f"; it asked for {self._pool_bytes} bytes of pinned memory, which "
            problem += "RANKLINK_STAGING_MIB sets"
        return faults.pack(self._blame(Unavailable, Cause.UNAVAILABLE, problem))

    def busy_stream(self) -> Error:
        problem = "is waiting for the work that was queued on its device's stream before the call"
        return self._blame(Timeout, Cause.NOT_CALLING, problem)

    def stop(self) -> None:
        """If the device is stuck in a copy, the memory that it may yet touch is kept."""
        closed = faults.pack(StaleHandle("the group is closed"))
        if self._thread is None or self._thread.stop(closed, _STOP_SECONDS):
            self._copier.stop()
            self._thread = None

    def _blame(self, kind: type[Error], cause: str, problem: str) -> Error:
        return self._job.blame(kind, cause, self._job.rank, problem)

    def _start(self) -> "StreamThread":
        from ranklink._device.streams import StreamThread  # It imports PyTorch.

        with self._lock:
            if self._thread is None:
                self._thread = StreamThread(self._copier, self._pool_bytes, self.fault_of)
            return self._thread
