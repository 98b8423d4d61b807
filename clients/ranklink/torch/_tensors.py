"""Tensors as buffers. A tensor is copied only if it is not plain, contiguous memory."""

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


def _stored(sparse: Tensor) -> Tensor:
    """A dense mask of the indices that it has entries for, even entries that are zero."""
    mask = torch.zeros(sparse.shape[: sparse.sparse_dim()], dtype=torch.bool)
    if sparse._nnz():
        mask[tuple(sparse._indices())] = True
    return mask


def _entries(dense: Tensor, mask: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(
        mask.nonzero().t(), dense[mask], dense.shape, is_coalesced=True, check_invariants=False
    )


def read_indices(sparse: Tensor) -> object:
    return to_dlpack(_stored(sparse))


class Outputs:
    """The tensors that an operation writes."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._masks: dict[int, Tensor] = {}

    def write(self, tensor: Tensor) -> object:
        if tensor.layout not in (torch.strided, torch.sparse_coo):
            expected = "a dense tensor or a sparse one in COO form, from to_sparse_coo()"
            raise InvalidArgument.of("torch.distributed", "the layout", tensor.layout, expected)
        plain = _plain(tensor)
        self.tensors.append(tensor)
        if plain is not tensor:
            self._copies.append((tensor, plain))
        return to_dlpack(plain)

    def write_indices(self, sparse: Tensor) -> object:
        """Follows `write`. Without it, the tensor keeps only the entries that are not zero."""
        mask = self._masks[id(sparse)] = _stored(sparse)
        return to_dlpack(mask)

    def copy_back(self) -> None:
        """Copies the results into tensors that had to be copied. Call it after success."""
        for tensor, plain in self._copies:
            # This may run on another thread, which does not have the caller's autograd modes.
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if (mask := self._masks.pop(id(tensor), None)) is not None:
                    plain = _entries(plain, mask)
                elif tensor.is_sparse:
                    plain = plain.to_sparse(tensor.sparse_dim())
                tensor.copy_(plain)
        self._copies = []


class AllOutputs(Outputs):
    """The outputs of several operations."""

    def __init__(self, parts: list[Outputs]) -> None:
        super().__init__()
        self.tensors = [tensor for part in parts for tensor in part.tensors]
        self._parts = parts

    def copy_back(self) -> None:
        for part in self._parts:
            part.copy_back()
