"""What a `state_dict` may hold, and its tensors as bytes."""

import time
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from ranklink._async.steps import poll, run
from ranklink.errors import InvalidArgument, Timeout

Tensor = Any
Device = Any

# Each piece has its own deadline, so that a large model is not taken for a frozen peer.
PIECE_BYTES = 64 << 20
_STREAM_SECONDS = 1800.0


def checked(operation: str, state_dict: object) -> dict[str, Tensor]:
    if not isinstance(state_dict, Mapping) or not state_dict:
        shown = state_dict if isinstance(state_dict, Mapping) else type(state_dict)
        expected = "names and tensors, as from model.state_dict()"
        raise InvalidArgument.of(operation, "state_dict", shown, expected)
    for name, tensor in state_dict.items():
        if not isinstance(name, str):
            raise InvalidArgument.of(operation, "a key of state_dict", name, "a name")
        if not isinstance(tensor, torch.Tensor):
            expected = "a tensor; leave that entry out"
            raise InvalidArgument.of(operation, f"state_dict[{name!r}]", type(tensor), expected)
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise InvalidArgument(
                f"{operation}: state_dict[{name!r}] is sparse, nested or quantized; expected a "
                "dense tensor"
            )
    return dict(state_dict)


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, whose module takes long to import."""
    return hasattr(tensor, "device_mesh")


def identity(tensor: Tensor) -> Hashable:
    """Equal for tied weights, on the meta device too, where every address is 0."""
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view, or a copy if the tensor is strided or conjugated."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def pieces(flat: Tensor) -> Iterable[tuple[int, Tensor]]:
    return ((at, flat[at : at + PIECE_BYTES]) for at in range(0, len(flat), PIECE_BYTES))


def await_streams(devices: Iterable[Device]) -> None:
    """Waits for the caller's queued work, since other threads have other current streams."""
    for device in set(devices):
        if device.type != "cpu":
            event = torch.accelerator.current_stream(device.index).record_event()
            if not run(poll(event.query, time.monotonic() + _STREAM_SECONDS)):
                raise Timeout(f"the work queued on {device} has not ended in {_STREAM_SECONDS:g} s")
