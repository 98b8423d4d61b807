"""An operation as PyTorch waits for it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from ranklink._async.steps import run
from ranklink._ops.running_transfer import Transfer
from ranklink.errors import Error
from ranklink.torch import _errors
from ranklink.torch._calls.streams import on_side_streams
from ranklink.torch._calls.tensors import Tensor, Tensors
from ranklink.torch._compiler import untraced
from ranklink.torch._running.loopback import Receive
from ranklink.torch._running.queued import Queued
from ranklink.torch._version import VERSION

_Transfer = Transfer | Queued | Receive


@untraced
class Work(dist.Work):  # type: ignore[misc]
    def __init__(
        self,
        transfers: Sequence[_Transfer],
        tensors: list[Tensors],
        seconds: float,
        submit: Callable[[Callable[[], None]], object],
    ) -> None:
        """`submit` runs a function on another thread."""
        super().__init__()
        self._transfers = transfers
        self._tensors = tensors
        self._seconds = seconds
        self._submit = submit
        self._copying = threading.Lock()
        self._source: int | None = None
        self._future: Any = None
        self._has_succeeded = False

    @classmethod
    def of_all(
        cls, works: Sequence["Work"], seconds: float, submit: Callable[[Callable[[], None]], object]
    ) -> "Work":
        transfers = [transfer for work in works for transfer in work._transfers]
        return cls(transfers, [each for work in works for each in work._tensors], seconds, submit)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """With a time-out of its own, it leaves the operation running and can be repeated."""
        deadline = time.monotonic() + (timeout.total_seconds() if timeout else self._seconds)
        with _errors.translated:
            for transfer in self._transfers:
                if timeout:
                    self._source = run(transfer.join(max(deadline - time.monotonic(), 0)))
                else:
                    self._source = self._finish(transfer, deadline)
            with self._copying:
                for each in self._tensors:
                    each.finish()
        self._has_succeeded = True
        return True

    def register(self) -> None:
        """Lets `wait_tensor` find it by its results, as in a compiled graph."""
        for tensor in self._results():
            torch._C._distributed_c10d._register_work(tensor, self)

    def _results(self) -> list[Tensor]:
        return [tensor for each in self._tensors for tensor in each.results]

    def _finish(self, transfer: _Transfer, deadline: float) -> int | None:
        """A receive that is interrupted as it ends leaves its message for the next."""
        was_done = transfer.done()
        try:
            return run(transfer.finish(deadline))
        except BaseException:
            # Keep the message if an earlier call, or the future, may have reported it.
            if not was_done and self._future is None and isinstance(transfer, Transfer):
                transfer.pending.undo()
            raise

    def get_future(self) -> Any:
        if (future := self._future) is None:
            devices = [device for each in self._tensors for device in each.streams.by_device]
            raw = torch.futures.Future(devices=devices)
            # To C++, a future with a Python exception has succeeded, and DDP crashes on its value.
            future = self._future = raw.then(lambda done: done.value())

            def complete() -> None:
                self._complete_aside(raw, devices) if devices else self._complete(raw)

            # As on Gloo, the future is done after `wait`. torchft's callbacks fail otherwise.
            complete() if self._has_succeeded else self._submit(complete)
        return future

    def _complete_aside(self, future: Any, devices: list[Any]) -> None:
        """The future records its events on the current streams, and its waiters wait for those."""
        try:
            side_streams = on_side_streams(devices)
        except Error as error:
            future.set_exception(error)
            return
        with side_streams:
            self._complete(future)

    def _complete(self, future: Any) -> None:
        try:
            self.wait()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(self._results())

    def is_completed(self) -> bool:
        if not all(transfer.done() for transfer in self._transfers):
            return False
        # The caller may read the tensors now, so `exception` copies the results back.
        self.exception()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        try:
            if all(transfer.done() for transfer in self._transfers):
                self.wait()
        except Error as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results()

    def source_rank(self) -> int:
        if self._source is None:
            raise RuntimeError("only a receive that has been waited for has a source rank")
        return self._source

    _source_rank = source_rank


@untraced
class _KeptWork(Work):
    """PyTorch 2.6 keeps only the C++ half of a Work that its C++ asked for, as DDP does.

    So one that is dropped unused keeps itself alive for a while, and frees its tensors once used.
    """

    _kept: ClassVar[deque[Work]] = deque(maxlen=4096)
    _is_used = _is_kept = False

    def __del__(self) -> None:
        if not self._is_used:
            self._is_kept = True
            self._kept.append(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._is_used = True
        super().wait(timeout)
        if self._future is None:
            self._free()
        return True

    def _complete(self, future: Any) -> None:
        super()._complete(future)
        self._free()

    def _free(self) -> None:
        if self._is_kept:
            self._transfers, self._tensors, self._future = (), [], None


AsyncWork = _KeptWork if VERSION < (2, 7) else Work
