"""Keeps a call's place on its caller's streams, whichever thread goes on with it.

The library starts an operation after the calling thread's current stream, and its bytes are on the
device when it is done. This orders the rest: a start on another thread, and copies into results.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any, Self

import torch

from ranklink._device.abilities import new_stream
from ranklink.errors import Error, Unavailable

Device = Any
Stream = Any


class Streams:
    """The stream that was current at a call, on each device that the call has tensors on."""

    def __init__(self, by_device: dict[Device, Stream]) -> None:
        self.by_device = by_device
        self._events: list[tuple[Device, Any]] = []

    def including(self, device: Device) -> Self:
        if device in self.by_device:
            return self
        with _explained([device]):
            return type(self)(self.by_device | {device: torch.accelerator.current_stream(device)})

    def record(self) -> None:
        """Notes how far the streams have been filled."""
        with _explained(self.by_device):
            self._events = [(each, self.by_device[each].record_event()) for each in self.by_device]

    def wait(self) -> None:
        """Makes this thread's current streams wait for the work before the last `record`."""
        with _explained(self.by_device):
            for device, event in self._events:
                if (current := torch.accelerator.current_stream(device)) != self.by_device[device]:
                    current.wait_event(event)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Queues the block's work on these streams, and then records.

        The call's temporaries were allocated on them, so the caching allocator needs no warning.
        """
        with _explained(self.by_device), ExitStack() as stack:
            for stream in self.by_device.values():
                if stream != torch.accelerator.current_stream(stream.device):
                    index = torch.accelerator.current_device_index()
                    stack.callback(torch.accelerator.set_device_index, index)
                    stack.enter_context(_current(stream))
            yield
        self.record()


NONE = Streams({})


def on_side_streams(devices: Collection[Device]) -> AbstractContextManager[object]:
    """For a thread of ours, whose default stream may be busy with the caller's later work.

    The thread stays on the last device. Going back to device 0 would make a context there.
    """
    with _explained(devices), ExitStack() as stack:
        for device in devices:
            stack.enter_context(_current(_side_stream(device)))
        return stack.pop_all()


@cache
def _side_stream(device: Device) -> Stream:
    return new_stream(device)


@contextmanager
def _current(stream: Stream) -> Iterator[None]:
    """It leaves the stream's device current."""
    before = torch.accelerator.current_stream(stream.device)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


@contextmanager
def _explained(devices: Collection[Device]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, Error) or not devices:
            raise
        names, reason = " or ".join(map(str, devices)), str(error).partition("\n")[0]
        raise Unavailable(f"the device {names} failed: {reason}") from error
