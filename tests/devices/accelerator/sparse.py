"""Sparse COO tensors on the simulated device."""

from functools import partial

import torch

aten = torch.ops.aten

# These touch values only through other operators, so the CPU's kernels serve any device.
STRUCTURAL = """
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors empty.memory_format
    empty_like _nnz sparse_dim dense_dim _indices _values indices values is_coalesced _coalesced_
    copy_ copy_sparse_to_sparse_ clone sparse_resize_ sparse_resize_and_clear_ resize_as_sparse_
"""

# Dropping it would drop its kernels.
_library = torch.library.Library("aten", "IMPL")


def install():
    for name in STRUCTURAL.split():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(aten, packet), overload or "default")
        _add(name, partial(operator.redispatch, torch.DispatchKeySet(torch.DispatchKey.SparseCPU)))
    _add("_coalesce", lambda tensor: tensor.cpu().coalesce().to(tensor.device))
    _add("_to_dense", lambda tensor, *_, **__: tensor.cpu().to_dense().to(tensor.device))
    _add("_to_sparse.sparse_dim", _to_sparse, "PrivateUse1")


def _add(name, kernel, key="SparsePrivateUse1"):
    _library.impl(name, kernel, key)


def _to_sparse(tensor, dimensions):
    return tensor.cpu().to_sparse(dimensions).to(tensor.device)
