"""The thread that makes a rank's device copies on side streams, and watches callers' streams."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from ranklink import _native
from ranklink._device.abilities import new_stream, queries_streams, records_streams
from ranklink._device.tensors import Device, Tensor

_Place = tuple[Tensor | memoryview, int]
_Finish = Callable[[bytes | None], None]

# Nothing announces an event. The pause between queries grows with the time since the last change.
_MIN_PAUSE, _MAX_PAUSE, _PAUSE_PER_SECOND = 20e-6, 1e-3, 0.125
_IDLE_SECONDS = 3600.0


class _Watched(NamedTuple):
    events: list[Any]
    finish: _Finish
    is_copy: bool


class StreamThread:
    """It waits for streams on the host, so one that is busy never holds up a side stream."""

    def __init__(
        self, copier: _native.Copier, pool_bytes: int, fault_of: Callable[[Exception], bytes]
    ) -> None:
        with torch.inference_mode(False):
            self._pool = torch.empty(pool_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._copier = copier
        self._fault_of = fault_of
        self._side_streams: dict[tuple[Device, bool], Any] = {}
        self._new: deque[tuple[tuple[Any, ...], _Watched]] = deque()
        self._watched: dict[object, deque[_Watched]] = {}
        """By stream. Its events end in order, so only the first need be queried."""
        self._last_fault: bytes | None = None
        self._has_started = False
        self._threads: list[threading.Thread] = []
        self._is_claimed = threading.Lock()

    def follow(self, devices: Iterable[Device]) -> _native.StreamWork | None:
        """The work that is queued on this thread's current streams, if there is any."""
        if not self._has_started:
            self._start()
        busy: tuple[Any, ...] = ()
        for device in devices:
            stream = torch.accelerator.current_stream(device.index)
            if not (queries_streams(device) and stream.query()):
                busy += (stream,)
        if not busy:
            return None
        work = _native.StreamWork()
        events = [stream.record_event() for stream in busy]
        self._new.append((busy, _Watched(events, work.finish, is_copy=False)))
        self._copier.wake()
        return work

    def stop(self, fault: bytes, seconds: float) -> bool:
        """Lets the copies end, and fails the waits for callers' streams. False if one is stuck."""
        self._last_fault = fault
        self._copier.wake()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(seconds)
        return not any(thread.is_alive() for thread in self._threads)

    def _start(self) -> None:
        """Ctrl-C may stop this at any point, so it is safe to repeat."""
        self._copier.set_pool(self._pool, self._pool.data_ptr(), self._pool.nbytes)
        thread = threading.Thread(target=self._run, name="ranklink-device", daemon=True)
        self._threads.append(thread)
        thread.start()
        self._has_started = True

    def _run(self) -> None:
        # A second thread would have side streams of its own, and so would reorder the copies.
        if not self._is_claimed.acquire(blocking=False):
            return
        changed = time.monotonic()
        while True:
            waited = time.monotonic() - changed
            pause = min(max(waited * _PAUSE_PER_SECOND, _MIN_PAUSE), _MAX_PAUSE)
            is_ending = self._last_fault is not None
            has_launched = self._launch_all(pause if self._watched or is_ending else _IDLE_SECONDS)
            if self._collect() or has_launched:
                changed = time.monotonic()
            elif is_ending and not self._watched:
                return

    def _launch_all(self, seconds: float) -> bool:
        batches = self._copier.take(seconds)
        for device, is_inward, parts, copies in batches:
            finish = partial(self._copier.finish, copies)
            try:
                stream = self._launch(device, is_inward, parts)
                watched = _Watched([stream.record_event()], finish, is_copy=True)
            except Exception as error:
                finish(self._fault_of(error))
            else:
                self._watched.setdefault(stream, deque()).append(watched)
        return bool(batches)

    def _launch(
        self, device: Device, is_inward: bool, parts: list[tuple[_Place, _Place, int]]
    ) -> Any:
        if (stream := self._side_streams.get((device, is_inward))) is None:
            stream = self._side_streams[device, is_inward] = new_stream(device)
        torch.accelerator.set_stream(stream)
        try:
            for into, source, size in parts:
                target, origin = _view(into, size), _view(source, size)
                target.copy_(origin, non_blocking=True)
                for tensor in (target, origin):
                    if not tensor.is_cpu and records_streams(device):
                        tensor.record_stream(stream)
        except Exception:
            # The batch's memory is about to be reused, and its first copies may be running.
            event = stream.record_event()
            while not event.query():
                time.sleep(_MAX_PAUSE)
            raise
        return stream

    def _collect(self) -> bool:
        has_changed = bool(self._new)
        while self._new:
            streams, watched = self._new.popleft()
            self._watched.setdefault(streams, deque()).append(watched)
            if not self._side_streams:
                # A thread starts on device 0, and freeing an event would make a context there.
                with suppress(RuntimeError):
                    torch.accelerator.set_device_index(streams[0].device_index)
        for stream, queue in list(self._watched.items()):
            while queue and self._try_finish(queue[0]):
                queue.popleft()
                has_changed = True
            if not queue:
                del self._watched[stream]
        return has_changed

    def _try_finish(self, watched: _Watched) -> bool:
        fault = None if watched.is_copy else self._last_fault
        try:
            if not fault and not all(event.query() for event in watched.events):
                return False
        except Exception as error:
            fault = self._fault_of(error)
        watched.finish(fault)
        return True


def _view(place: _Place, size: int) -> Tensor:
    whole, offset = place
    if isinstance(whole, memoryview):
        return torch.frombuffer(whole, dtype=torch.uint8)
    return whole.narrow(0, offset, size)
