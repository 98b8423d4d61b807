"""Messages that a rank sends to itself, as `batch_isend_irecv` may ask for."""

import threading
import time
from collections import defaultdict, deque
from typing import NamedTuple

import torch

from ranklink._async.steps import Signal, Steps, until_set
from ranklink._device.abilities import records_streams
from ranklink.errors import Cause, Error, Mismatch, StaleHandle, Timeout
from ranklink.torch._calls.streams import Streams
from ranklink.torch._calls.tensors import Tensor, assign


class _Message(NamedTuple):
    copy: Tensor
    streams: Streams


class Receive:
    """It is waited for as a `Transfer` is."""

    def __init__(self, loopback: "Loopback", tensor: Tensor, streams: Streams, tag: int) -> None:
        self._loopback = loopback
        self._streams = streams
        self._tensor = tensor
        self.tag = tag
        self._ended = Signal()
        self._error: Error | None = None

    def deliver(self, message: _Message) -> None:
        mine, theirs = (f"{t.numel()} of {t.dtype}" for t in (self._tensor, message.copy))
        if mine != theirs:
            rank = self._loopback.rank
            text = f"size or dtype differs: rank {rank} sent itself {theirs}, and receives {mine}"
            self.fail(Mismatch(text, ranks=[rank]))
            return
        try:
            with self._streams.resumed():
                message.streams.wait()
                assign(self._tensor, message.copy)
                for device in filter(records_streams, message.streams.by_device):
                    message.copy.record_stream(torch.accelerator.current_stream(device))
        except Error as error:
            self._error = error
        self._ended.set()

    def fail(self, error: Error) -> None:
        self._error = error
        self._ended.set()

    def done(self) -> bool:
        return self._ended.is_set

    def join(self, timeout: float) -> Steps[int]:
        rank = self._loopback.rank
        if not (yield from until_set(self._ended, time.monotonic() + timeout)):
            text = f"recv timed out: rank {rank} has not sent itself a message with tag {self.tag}"
            raise Timeout(text, cause=Cause.NOT_CALLING, ranks=[rank])
        if self._error:
            raise self._error
        return rank

    def finish(self, deadline: float) -> Steps[int]:
        try:
            return (yield from self.join(deadline - time.monotonic()))
        finally:
            self._loopback.withdraw(self)


class Loopback:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._lock = threading.Lock()
        self._messages: defaultdict[int, deque[_Message]] = defaultdict(deque)
        self._receives: list[Receive] = []

    def send(self, tensor: Tensor, streams: Streams, tag: int) -> None:
        """Copies the tensor, so the send has completed."""
        with streams.resumed():
            message = _Message(tensor.detach().to_dense().clone().contiguous(), streams)
        with self._lock:
            if receive := next((each for each in self._receives if each.tag == tag), None):
                self._receives.remove(receive)
                receive.deliver(message)
            else:
                self._messages[tag].append(message)

    def receive(self, tensor: Tensor, streams: Streams, tag: int) -> Receive:
        receive = Receive(self, tensor, streams, tag)
        with self._lock:
            if tag not in self._messages:
                self._receives.append(receive)
                return receive
            receive.deliver(self._messages[tag].popleft())
            if not self._messages[tag]:
                del self._messages[tag]
        return receive

    def withdraw(self, receive: Receive) -> None:
        with self._lock:
            if receive in self._receives:
                self._receives.remove(receive)

    def close(self) -> None:
        with self._lock:
            self._messages.clear()
            while self._receives:
                self._receives.pop().fail(StaleHandle("the group is closed"))
