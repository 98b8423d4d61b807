"""Tensors as buffers. A tensor is copied only if it is not plain, contiguous memory."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from ranklink.errors import InvalidArgument
from ranklink.torch._calls import streams

Tensor = Any


def _plain(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        tensor = tensor.detach().to_dense()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.contiguous()


def as_bytes(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element may have any stride, which a view as bytes refuses.
    return tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


@cache
def _is_in_dlpack(dtype: Any) -> bool:
    try:
        to_dlpack(torch.empty(1, dtype=dtype, device="cpu"))
    except (BufferError, RuntimeError):
        return False
    return True


def _overlap(one: Tensor, other: Tensor) -> bool:
    first, second = one.data_ptr(), other.data_ptr()
    return bool(first < second + other.nbytes and second < first + one.nbytes)


class Tensors:
    """The tensors of one operation: it lends them as buffers, and writes the results back."""

    is_reduction = writes_back = False
    streams = streams.NONE

    def __init__(self) -> None:
        self.results: list[Tensor] = []
        self._written: list[Tensor] = []
        self._finishers: list[Callable[[], object]] = []

    def read(self, tensor: Tensor) -> object:
        return self._buffer(_plain(tensor))

    def read_after(
        self, tensor: Tensor, outputs: int, own: int | None = 0, shift: int = 0
    ) -> object:
        """An input that may overlap the last `outputs` tensors written, in which case it is copied.

        Only this rank's own part can stay in place: at `shift` bytes from the output `own`.
        """
        plain, written = _plain(tensor), self._written[len(self._written) - outputs :]
        is_own = (
            own is not None
            and written[own:]
            and plain.data_ptr() == written[own].data_ptr() + shift
        )
        if not is_own and any(_overlap(plain, each) for each in written):
            plain = plain.detach().clone()
        return self._buffer(plain)

    def read_all_after(self, tensors: Iterable[Tensor], outputs: int) -> list[object]:
        """As `read_after` with no own part, but it does not compare each input with each output."""
        written = self._written[len(self._written) - outputs :]
        spans = sorted([(start := each.data_ptr(), start + each.nbytes) for each in written])
        starts, ends = [start for start, _ in spans], [0, *accumulate([e for _, e in spans], max)]
        buffers = []
        for plain in map(_plain, tensors):
            start = plain.data_ptr()
            overlaps = start < ends[bisect_left(starts, start + plain.nbytes)]
            buffers.append(self._buffer(plain.detach().clone() if overlaps else plain))
        return buffers

    def write(self, tensor: Tensor) -> object:
        if tensor.layout not in (torch.strided, torch.sparse_coo):
            expected = "a dense tensor or a sparse one in COO form, from to_sparse_coo()"
            raise InvalidArgument.of("torch.distributed", "the layout", tensor.layout, expected)
        plain = _plain(tensor)
        self.results.append(tensor)
        self._written.append(plain)
        if plain is not tensor:
            self.write_back(partial(assign, tensor, plain))
        return self._buffer(plain)

    def add_result(self, tensor: Tensor) -> None:
        """One that is not lent as an output."""
        self.results.append(tensor)
        if not tensor.is_cpu:
            self.streams = self.streams.including(tensor.device)

    def _buffer(self, plain: Tensor) -> object:
        if not plain.is_cpu:
            self.streams = self.streams.including(plain.device)
            return plain if _is_in_dlpack(plain.dtype) else self._untyped(plain)
        try:
            # A capsule costs a tenth of Tensor.__dlpack__, and takes a tensor that requires grad.
            return to_dlpack(plain)
        except (BufferError, RuntimeError):
            return to_dlpack(self._untyped(plain))

    def _untyped(self, plain: Tensor) -> Tensor:
        """DLPack lacks some dtypes, such as float8 in older PyTorch. Their bytes can still move."""
        if self.is_reduction:
            expected = "an integer, floating-point, complex or bool type of 8 bits or more"
            raise InvalidArgument.of("reduce", "dtype", plain.dtype, expected) from None
        return as_bytes(plain)

    def on_success(self, finisher: Callable[[], object]) -> None:
        self._finishers.append(finisher)

    def write_back(self, copy: Callable[[], object]) -> None:
        """`copy` fills a result, after success."""
        self.writes_back = True
        self._finishers.append(copy)

    def finish(self) -> None:
        """Call it after success. Work on the current streams then sees the results."""
        if self.streams.by_device:
            with self.streams.resumed() if self.writes_back else nullcontext():
                self._run_finishers()
            self.writes_back = False
            self.streams.wait()
        elif self._finishers:
            self._run_finishers()

    def _run_finishers(self) -> None:
        for finisher in self._finishers:
            finisher()
        self._finishers, self._written = [], []


def assign(tensor: Tensor, values: Tensor) -> None:
    """Copies into `tensor`. A dense one keeps its version, as if its memory had been written."""
    # This may run on another thread, which does not have the caller's autograd modes.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.is_sparse:
            values = values if values.is_sparse else values.to_sparse(tensor.sparse_dim())
            tensor.copy_(values.to(tensor.device))
            return
        # An expanded tensor has one element for all the positions of a dimension.
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor.data[once].copy_(values.view(tensor.shape)[once])


def bump_versions(tensors: list[Tensor]) -> None:
    """Tells autograd that they have been overwritten."""
    torch.autograd.graph.increment_version([each for each in tensors if not each.is_inference()])
