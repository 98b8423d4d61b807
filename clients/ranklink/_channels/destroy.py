"""Destroying channels."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ranklink._async.steps import Steps, poll
from ranklink._base import faults
from ranklink._channels.channel_table import ChannelTable
from ranklink._channels.end import End
from ranklink._daemon.session import Session
from ranklink._diagnosis.first_cause import FailedCalls
from ranklink._diagnosis.page import Page, shown_peers
from ranklink._native import OperationKind
from ranklink._state.job import Job
from ranklink._state.runtime import Runtime
from ranklink.errors import Error, StaleHandle
from ranklink.v1.channel_pb2 import DestroyChannelsRequest, DestroyChannelsResponse
from ranklink.v1.diagnosis_pb2 import Wait


@dataclass(eq=False, repr=False)
class Destroyer:
    _job: Job
    _runtime: Runtime
    _session: Session
    _table: ChannelTable
    _page: Page
    _failures: FailedCalls

    def destroy(
        self, ends: Sequence[End], timeout: float | None, *, after_failure: bool = False
    ) -> Steps[None]:
        """The user's call. After a failure it does not wait for sends, which may never end."""
        self._runtime.worker.check()
        started, deadline = time.monotonic(), self._job.setup_deadline("destroy", timeout)
        if self._runtime.is_closed:
            return
        peers = shown_peers(end.info.peer for end in ends)

        def have_sent() -> bool:
            return not any(end.native.is_sending() for end in ends)

        with self._page.recording(OperationKind.DESTROY, peers):
            if after_failure:
                self.abandon(ends)
                return
            if not have_sent():
                wait = Wait(operation="destroy", peers=peers, detail="sends are pending")
                with self._page.showing(wait, started, deadline):
                    yield from poll(have_sent, deadline)
            try:
                yield from self.destroy_now(ends, deadline)
            except Error as error:
                if not self._runtime.is_closed:
                    raise self._failures.record_setup(error, "destroy", started) from None

    def destroy_now(
        self, ends: Sequence[End], deadline: float, reason: Error | None = None
    ) -> Steps[None]:
        self._close(ends, reason)
        try:
            yield from self._tell_daemon(ends, deadline)
        except BaseException:
            self.abandon(ends)
            raise

    def abandon(self, ends: Sequence[End]) -> None:
        """Destroys in the background, so that the daemon does not hand these ends out again."""
        if ends:
            self._close(ends, None)
            deadline = time.monotonic() + self._job.setup_timeout
            self._runtime.background.start(self._tell_daemon(ends, deadline))

    def _close(self, ends: Sequence[End], reason: Error | None) -> None:
        rank = self._job.rank
        with self._runtime.lock:
            for end in ends:
                message = f"channel {end.info.name!r} was destroyed by rank {rank}"
                error = end.fail(reason or StaleHandle(message, ranks=[rank]))
                # Another end may yet open the native default channel that this one names.
                if end.is_open or not end.info.automatic:
                    end.native.close(faults.pack(error))

    def _tell_daemon(self, ends: Sequence[End], deadline: float) -> Steps[None]:
        # First the peer must have all that was sent, since the daemon will close its end.
        for end in ends:
            if end.is_open:
                yield from self._table.release(end, deadline)
        # A lost peer's channels go with it, and its daemon may be down too.
        if ids := [e.info.id for e in ends if e.is_listed and e.info.peer not in self._job.gone]:
            request = DestroyChannelsRequest(lease=self._session.lease, channel_ids=ids)
            yield from self._session.call(request, DestroyChannelsResponse, deadline)
