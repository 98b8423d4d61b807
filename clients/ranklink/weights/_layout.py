"""Where each tensor lies in a worker's memory, and whether a trainer's tensors fit there."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from ranklink.errors import InvalidArgument
from ranklink.weights._shards import Shard
from ranklink.weights._tensors import Device, Tensor, identity, is_sharded

# What accelerators' allocators give, and so what their kernels may assume.
_ALIGNMENT = 512
_MAX_SHOWN = 5


class Place(NamedTuple):
    dtype: str
    shape: list[int]
    buffer: int
    """Each device has one."""
    offset: int


class Layout:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.places: dict[str, Place] = {}
        self.sizes: dict[Device, int] = {}
        """Of the buffers, in their order."""
        self.nbytes = 0
        self._kinds = {name: (each.dtype, each.nbytes) for name, each in tensors.items()}
        tied: dict[Hashable, Place] = {}
        for name, tensor in tensors.items():
            if is_sharded(tensor):
                raise InvalidArgument(
                    f"Receiver: state_dict[{name!r}] is a DTensor; expected a plain tensor, since "
                    "a worker receives the whole of each"
                )
            if (key := identity(tensor)) not in tied:
                tied[key] = self._add(tensor)
            self.places[name] = tied[key]

    def _add(self, tensor: Tensor) -> Place:
        device = torch.device("cpu") if tensor.is_meta else tensor.device
        offset = self.sizes.setdefault(device, 0)
        # An empty tensor takes room too, so that only tied ones have the same offset.
        self.sizes[device] += -(-max(tensor.nbytes, 1) // _ALIGNMENT) * _ALIGNMENT
        self.nbytes += tensor.nbytes
        return Place(str(tensor.dtype), list(tensor.shape), list(self.sizes).index(device), offset)

    def views(self, buffers: list[Tensor]) -> dict[str, Tensor]:
        def view(name: str, place: Place) -> Tensor:
            dtype, nbytes = self._kinds[name]
            flat = buffers[place.buffer][place.offset : place.offset + nbytes]
            return flat.view(dtype).view(place.shape)

        return {name: view(name, place) for name, place in self.places.items()}


def differences(shards: dict[str, Shard], places: dict[str, Place]) -> str:
    """Says why the trainer's tensors do not fit the worker's, or is empty if they do."""
    found = [f"{name!r} is only at the worker" for name in places if name not in shards]
    first_at: dict[tuple[int, int], str] = {}
    for name, shard in shards.items():
        if (place := places.get(name)) is None:
            found.append(f"{name!r} is only at the trainer")
        elif shard.dtype != place.dtype:
            found.append(
                f"{name!r} is {shard.dtype} at the trainer and {place.dtype} at the worker"
            )
        elif shard.shape != place.shape:
            found.append(
                f"{name!r} has shape {shard.shape} at the trainer and {place.shape} at the worker"
            )
        else:
            first = first_at.setdefault((place.buffer, place.offset), name)
            if not shard.equals(shards[first]):
                found.append(
                    f"{first!r} and {name!r} are tied at the worker, but differ at the trainer"
                )
    more = f"; and {len(found) - _MAX_SHOWN} more" if len(found) > _MAX_SHOWN else ""
    return "; ".join(found[:_MAX_SHOWN]) + more
