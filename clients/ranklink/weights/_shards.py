"""The part of each tensor that one rank of a trainer sends, and how it is put in place."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ranklink._channels.end import RemoteRegion
from ranklink.channel import Channel
from ranklink.errors import InvalidArgument
from ranklink.group import Group
from ranklink.weights import _tensors
from ranklink.weights._tensors import PIECE_BYTES, Tensor

_MAX_BATCH = 1 << 16


@dataclass(frozen=True, eq=False)
class Shard:
    dtype: str
    shape: list[int]
    """Of the whole tensor."""
    local: Tensor | None
    """None if this rank sends nothing of it."""
    corner: tuple[int, ...]
    """The index of its first element in the whole tensor."""

    def equals(self, other: "Shard") -> bool:
        """By value too, since converting a state_dict's dtype unties its weights."""
        if self.local is None or other.local is None:
            return self.local is other.local
        return self.corner == other.corner and (
            _tensors.identity(self.local) == _tensors.identity(other.local)
            or torch.equal(self.local, other.local.to(self.local.device))
        )

    def put(self, group: Group, channel: Channel, remote: RemoteRegion, offset: int) -> int:
        """Writes it into the whole tensor, which starts at `offset`. Returns the bytes written."""
        if self.local is None:
            return 0
        flat, starts = _tensors.as_bytes(self.local), offset + self._run_starts(self.local)
        run = len(flat) // len(starts)
        if len(starts) == 1 or run >= PIECE_BYTES:
            for number, start in enumerate(starts.tolist()):
                for at, piece in _tensors.pieces(flat[number * run : (number + 1) * run]):
                    channel.put(piece, remote, start + at)
            return len(flat)
        count = min(PIECE_BYTES // run, _MAX_BATCH)
        with group.register(flat, "shard") as region:
            for first in range(0, len(starts), count):
                batch = starts[first : first + count]
                sources = (first + np.arange(len(batch))) * run
                channel.put_batch(region, remote, sources, batch, np.full(len(batch), run))
        return len(flat)

    def _run_starts(self, local: Tensor) -> "np.typing.NDArray[np.int64]":
        """Where each of its contiguous runs starts in the whole tensor, in bytes."""
        dimensions = range(len(self.shape))
        strides = [math.prod(self.shape[each + 1 :]) * local.itemsize for each in dimensions]
        starts = np.array([sum(self.corner[each] * strides[each] for each in dimensions)], np.int64)
        last_cut = max(
            (each for each in dimensions if local.shape[each] != self.shape[each]), default=0
        )
        for each in range(last_cut):
            starts = np.add.outer(starts, np.arange(local.shape[each]) * strides[each]).ravel()
        return starts


def shard_of(name: str, tensor: Tensor, rank: int, size: int) -> Shard:
    """Each element has one sender: rank 0 for a plain tensor, and the first of any replicas."""
    if tensor.is_meta:
        raise InvalidArgument(f"push: state_dict[{name!r}] is on the meta device; expected data")
    if _tensors.is_sharded(tensor):
        local, corner = _local_part(name, tensor, size)
    else:
        local, corner = tensor if rank == 0 else None, (0,) * tensor.dim()
    sent = local.detach() if local is not None and local.numel() else None
    return Shard(str(tensor.dtype), list(tensor.shape), sent, corner)


def _local_part(name: str, tensor: Tensor, size: int) -> tuple[Tensor | None, tuple[int, ...]]:
    mesh, placements = tensor.device_mesh, tensor.placements
    if mesh.size() > size:
        raise InvalidArgument(
            f"push: state_dict[{name!r}] is spread over {mesh.size()} ranks, and this Sender's "
            f"size is {size}; make one at each rank, with its `rank` and `size`"
        )
    for number, placement in enumerate(placements):
        # FSDP2 over tensor parallelism shards in strides, which the later placements cancel.
        later = math.prod(
            mesh.size(each)
            for each in range(number + 1, mesh.ndim)
            if getattr(placements[each], "dim", None) == getattr(placement, "dim", None)
        )
        if placement.is_partial() or getattr(placement, "split_factor", later) not in (1, later):
            expected = "Shard or Replicate; call redistribute() first"
            raise InvalidArgument.of("push", f"a placement of {name!r}", placement, expected)
    coordinate = mesh.get_coordinate()
    if coordinate is None or any(
        index and placement.is_replicate()
        for index, placement in zip(coordinate, placements, strict=True)
    ):
        return None, ()
    # Distributed checkpoints place a shard by the same call.
    (chunk,) = tensor.__create_chunk_list__()
    local = tensor.detach().to_local()
    if local.numel() and local.shape != chunk.sizes:
        expected = f"{list(chunk.sizes)}, as its placements give"
        raise InvalidArgument.of(
            "push", f"the local shape of {name!r}", list(local.shape), expected
        )
    return local, tuple(chunk.offsets)
