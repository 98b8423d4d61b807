"""Collectives on sparse COO tensors, which move only the stored entries."""

from hashlib import blake2b
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from ranklink.errors import Mismatch
from ranklink.group import Group
from ranklink.torch._calls.tensors import Tensor, as_bytes, assign


class SparseSum:
    """Gives each receiver the sum of the senders' tensors.

    An index stays in the result even if its values cancel, since an optimizer treats that unlike
    an index that no rank has.
    """

    def __init__(self, group: Group, tensor: Tensor, senders: range, receivers: range) -> None:
        self._group = group
        self._tensor = tensor
        self._receivers = receivers
        self._counts: list[int] = []
        self._payloads: list[Tensor] = []
        own = tensor.detach().coalesce().cpu()
        self._count = own._nnz() if group.rank in senders else 0
        entries = as_bytes(own.indices()), as_bytes(own.values())
        self._payload = torch.cat(entries)[: self._count * self._entry_bytes()]

    def start(self, timeout: float, async_op: bool) -> Any:
        """Blocks until every rank has said how many entries it has."""
        group, tensor = self._group, self._tensor
        kind = repr((tuple(tensor.shape), tensor.sparse_dim(), tensor.dtype))
        digest = int.from_bytes(blake2b(kind.encode(), digest_size=7).digest())
        headers = torch.empty(group.size, 2, dtype=torch.int64, device="cpu")
        header = headers.new_tensor([self._count, digest])
        group.all_gather(to_dlpack(headers), to_dlpack(header), timeout=timeout)
        self._counts, digests = headers.t().tolist()
        if others := [rank for rank, each in enumerate(digests) if each != digest]:
            raise Mismatch(
                f"the sparse tensor's shape, sparse_dim or dtype differs: rank {group.rank} has "
                f"{kind}, and rank {others[0]} does not",
                ranks=sorted([group.rank, others[0]]),
            )
        entry_bytes = self._entry_bytes() if group.rank in self._receivers else 0
        self._payloads = [self._payload.new_empty(count * entry_bytes) for count in self._counts]
        sent = [self._payload[: None if r in self._receivers else 0] for r in range(group.size)]
        buffers = [*map(to_dlpack, self._payloads)], [*map(to_dlpack, sent)]
        return group.all_to_all(*buffers, timeout=timeout, async_op=async_op)

    def finish(self, divisor: int = 1) -> None:
        tensor = self._tensor
        if self._group.rank not in self._receivers:
            return
        dims = tensor.sparse_dim()
        indices, values = [], []
        for count, payload in zip(self._counts, self._payloads, strict=True):
            split = 8 * dims * count
            indices.append(payload[:split].view(torch.int64).view(dims, count))
            # The clone aligns the values for their type.
            values.append(
                payload[split:].clone().view(tensor.dtype).view(count, *tensor.shape[dims:])
            )
        total = torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), tensor.shape, check_invariants=True
        ).coalesce()
        assign(tensor, total if divisor == 1 else total / divisor)

    def _entry_bytes(self) -> int:
        tensor, dims = self._tensor, self._tensor.sparse_dim()
        return int(8 * dims + tensor.shape[dims:].numel() * tensor.dtype.itemsize)
