"""Tensors as buffers. Only one that is not plain, contiguous memory gets a copy to stand in."""

from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from ranklink.errors import InvalidArgument

Tensor = Any


def _unwrapped(tensor: Tensor) -> Tensor:
    """A subclass that intercepts operations has no memory of its own."""
    if hasattr(tensor, "trigger_wait"):
        return tensor.trigger_wait()  # A functional collective's result.
    expected = "a plain tensor, such as a DTensor's to_local()"
    raise InvalidArgument.of("torch.distributed", "the tensor", type(tensor).__name__, expected)


def _plain(tensor: Tensor) -> Tensor:
    if tensor._python_dispatch:
        tensor = _unwrapped(tensor)
    if tensor.layout is not torch.strided:
        return tensor.detach().to_dense()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor.contiguous()


def read(tensor: Tensor) -> object:
    # A capsule costs a tenth of Tensor.__dlpack__, and takes a tensor that requires a gradient.
    return to_dlpack(_plain(tensor))


class Outputs:
    """The tensors that an operation writes."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._stand_ins: list[tuple[Tensor, Tensor]] = []

    def write(self, tensor: Tensor) -> object:
        plain = _plain(tensor)
        self.tensors.append(tensor)
        if plain is not tensor:
            self._stand_ins.append((tensor, plain))
        return to_dlpack(plain)

    def settle(self) -> None:
        """Call it when the operation has succeeded."""
        for tensor, plain in self._stand_ins:
            # This may be another thread, whose modes are not the caller's.
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(plain.to_sparse(tensor.sparse_dim()) if tensor.is_sparse else plain)
        self._stand_ins = []


class AllOutputs(Outputs):
    """Those of several operations."""

    def __init__(self, parts: list[Outputs]) -> None:
        super().__init__()
        self.tensors = [tensor for part in parts for tensor in part.tensors]
        self._parts = parts

    def settle(self) -> None:
        for part in self._parts:
            part.settle()
