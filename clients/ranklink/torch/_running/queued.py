"""A collective that starts when the futures before it have run their callbacks.

A callback may start collectives too, as PowerSGD's hook does. If those raced with the caller's,
ranks would start them in different orders, and sum tensors that do not belong together.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ranklink._async.steps import Signal, Steps, until_set
from ranklink._ops.communicator import Communicator
from ranklink._ops.running_transfer import Transfer
from ranklink.errors import Error, StaleHandle, Timeout, Unavailable
from ranklink.torch._calls.streams import Streams, on_side_streams


class Queued:
    """Callers wait for it with the same methods as for a `Transfer`."""

    def __init__(
        self, group: Communicator, start: Callable[[], Transfer], streams: Streams
    ) -> None:
        self._group = group
        self._start = start
        self._started = Signal()
        self._outcome: Transfer | Exception
        self._streams = streams
        if streams.by_device:
            with self._failing_the_group():
                streams.record()

    def start(self) -> None:
        try:
            self._outcome = self._start_aside() if self._streams.by_device else self._start()
        except Exception as error:
            self._outcome = error
        self._started.set()

    def _start_aside(self) -> Transfer:
        """After the work that the caller had queued at its call, and not after its later work."""
        with self._failing_the_group(), on_side_streams(self._streams.by_device):
            self._streams.wait()
            return self._start()

    @contextmanager
    def _failing_the_group(self) -> Iterator[None]:
        """The peers would wait for a collective that a failed device keeps from starting."""
        try:
            yield
        except Unavailable as error:
            rank = self._group.member.job.rank
            self._group.fail(Unavailable(f"at rank {rank}, {error}", ranks=[rank]))
            raise

    def done(self) -> bool:
        if not self._started.is_set:
            return False
        return isinstance(self._outcome, Exception) or self._outcome.done()

    def join(self, timeout: float) -> Steps[int | None]:
        deadline = time.monotonic() + timeout
        transfer = yield from self._transfer(deadline)
        return (yield from transfer.join(max(deadline - time.monotonic(), 0)))

    def finish(self, deadline: float) -> Steps[int | None]:
        try:
            transfer = yield from self._transfer(deadline)
        except BaseException as error:
            # The caller has its tensors back, so the collective must never run.
            if not self.done():
                rank = self._group.member.job.rank
                interrupted = StaleHandle(f"rank {rank} gave up a collective", ranks=[rank])
                self._group.fail(error if isinstance(error, Error) else interrupted)
            raise
        return (yield from transfer.finish(deadline))

    def _transfer(self, deadline: float) -> Steps[Transfer]:
        since = time.monotonic()
        if not (yield from until_set(self._started, deadline)):
            job, ranks = self._group.member.job, list(self._group.describe("", 0).peers)
            ahead = f"one that waits for ranks {ranks}" if ranks else "a future's callback"
            raise Timeout(
                f"rank {job.rank} of job {job.name!r}: a collective timed out after "
                f"{time.monotonic() - since:.1f} s, behind {ahead}",
                ranks=ranks,
            )
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome
