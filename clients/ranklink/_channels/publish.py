"""Publishing regions on channels, withdrawing them, and waiting for the peer's."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from ranklink._async.steps import Steps, poll
from ranklink._base import checks
from ranklink._channels.end import End, Registration, RemoteRegion
from ranklink._channels.region_table import MAX_NAME_LENGTH, RegionTable
from ranklink._daemon.session import Session
from ranklink._device.stager import Stager
from ranklink._diagnosis.first_cause import FailedCalls
from ranklink._diagnosis.page import Page
from ranklink._diagnosis.timeouts import Timeouts
from ranklink._native import OperationKind
from ranklink._state.job import Job
from ranklink._state.runtime import Runtime
from ranklink.errors import Cause, Error, StaleHandle, Timeout, Unavailable
from ranklink.v1.channel_pb2 import MemoryUpdate, UpdateMemoryRequest, UpdateMemoryResponse
from ranklink.v1.diagnosis_pb2 import Wait


@dataclass(eq=False, repr=False)
class Publisher:
    _job: Job
    _runtime: Runtime
    _session: Session
    _regions: RegionTable
    _stager: Stager
    _page: Page
    _timeouts: Timeouts
    _failures: FailedCalls

    def await_devices(
        self, operation: str, regions: Iterable[Registration], deadline: float
    ) -> Steps[None]:
        """Waits for the work that is queued on the regions' devices, before they are published."""
        started, devices = time.monotonic(), (region.device for region in regions)
        try:
            yield from self._stager.await_streams(devices, deadline)
        except Error as error:
            raise self._failures.record_setup(error, operation, started) from None

    def update(
        self, end: End, add: Sequence[Registration], remove: Sequence[Registration], deadline: float
    ) -> Steps[None]:
        with self._runtime.lock:
            self._check_open(end, "update_mem")
            remove = [region for region in remove if region not in add]
            try:
                end.update(add, remove)
            except Unavailable as error:
                raise self._failures.record_setup(error, "update_mem", time.monotonic()) from None
            change = end.describe_update(add, remove)
        try:
            yield from self._announce("update_mem", [end], [change], deadline)
        except StaleHandle:
            # The packet that says why the channel has ended may not have been read yet.
            yield from self._runtime.changes.until(self._session.is_caught_up, deadline)
            self._check_open(end, "update_mem")
            raise
        for region in remove:
            yield from self._await_copies("update_mem", region, [end], deadline)

    def close(self, region: Registration, timeout: float | None) -> Steps[None]:
        self._runtime.worker.check()
        if self._runtime.is_closed:
            return
        deadline = self._job.setup_deadline("close", timeout)
        with self._runtime.lock:
            ends = list(region.ends)
            for end in ends:
                end.update((), [region])
            self._regions.close(region)
        yield from self._announce_on_open(
            "close", ends, lambda end: end.describe_update((), [region]), deadline
        )
        yield from self._await_copies("close", region, ends, deadline)

    def publish_keys(self, operation: str, ends: Iterable[End], deadline: float) -> Steps[None]:
        """A spec lists regions without keys, since the transport is not known by then."""

        def change(end: End) -> MemoryUpdate:
            with self._runtime.lock:
                return end.describe_update(end.published.values(), ())

        keyed = [end for end in ends if end.driver.needs_region_keys]
        yield from self._announce_on_open(operation, keyed, change, deadline)

    def remote(self, end: End, name: str, timeout: float | None) -> Steps[RemoteRegion]:
        self._runtime.check("remote")
        checks.text("remote", "name", name, MAX_NAME_LENGTH)
        started, deadline = time.monotonic(), self._job.setup_deadline("remote", timeout)
        info = end.info

        # The peer may have replaced the region and then sent a message, which outruns the daemon.
        def is_known() -> bool:
            return self._session.is_caught_up() and bool(end.error or end.reachable(name))

        if not is_known():
            detail = f"region {name!r} on channel {info.name!r}"
            wait = Wait(operation="remote", peers=[info.peer], detail=detail)
            with self._page.showing(wait, started, deadline):
                yield from self._runtime.changes.until(is_known, deadline)
            if not end.error and not end.reachable(name):
                error = yield from self._timeouts.explain(wait, started)
                names = sorted(filter(end.reachable, end.remote.copy()))
                published = ", ".join(map(repr, names[:8])) or "nothing"
                message = f"rank {info.peer} has not published {name!r}, only {published}: {error}"
                error = self._failures.record_setup(error.reworded(message), "remote", started)
                raise self._failures.mark_overdue((info.id, name), error)
        with self._runtime.lock:
            self._check_open(end, "remote")
            if region := end.reachable(name):
                self._failures.mark_arrived((info.id, name))
                return region
        raise StaleHandle(f"remote: rank {info.peer} has just withdrawn region {name!r}")

    def _check_open(self, end: End, operation: str) -> None:
        if end.error:
            raise self._failures.record_setup(end.error, operation, time.monotonic())

    def _announce_on_open(
        self,
        operation: str,
        ends: list[End],
        change: Callable[[End], MemoryUpdate],
        deadline: float,
    ) -> Steps[None]:
        """Announces a change on those of the channels that have not ended."""
        while live := [end for end in ends if not end.error]:
            try:
                yield from self._announce(operation, live, list(map(change, live)), deadline)
                break
            except StaleHandle:
                # A channel ended meanwhile, which fails the whole batch.
                if not (
                    yield from self._runtime.changes.until(partial(_any_ended, live), deadline)
                ):
                    raise

    def _announce(
        self, operation: str, ends: list[End], changes: list[MemoryUpdate], deadline: float
    ) -> Steps[None]:
        request = UpdateMemoryRequest(lease=self._session.lease, updates=changes)
        started = time.monotonic()
        with self._page.recording(OperationKind.UPDATE_MEM, [end.info.peer for end in ends]):
            try:
                response = yield from self._session.call(request, UpdateMemoryResponse, deadline)
            except Error as error:
                self._runtime.check(operation)
                raise self._failures.record_setup(error, operation, started) from None
        with self._runtime.lock:
            for end, change, version in zip(ends, changes, response.versions, strict=True):
                end.on_announced(change, version)

    def _await_copies(
        self, operation: str, region: Registration, ends: list[End], deadline: float
    ) -> Steps[None]:
        """Waits until no peer is copying to or from a region that has been withdrawn."""
        for end in ends:
            if not (yield from poll(partial(end.is_revoked, region), deadline)):
                problem = (
                    f"has stopped in the middle of a copy, so region {region.name!r} is kept alive "
                    "and may still change; call again to go on waiting"
                )
                error = self._job.blame(Timeout, Cause.FROZEN, end.info.peer, problem)
                raise self._failures.record(error.reworded(f"{operation}: {error}"))
            with self._runtime.lock:
                end.forget(region)


def _any_ended(ends: list[End]) -> bool:
    return any(end.error for end in ends)
