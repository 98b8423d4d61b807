"""Device tensors as buffers."""

from functools import cache
from typing import Any

import torch

from ranklink import _native
from ranklink._device import vendors
from ranklink.errors import InvalidArgument

Tensor = Any
Device = Any

_devices: dict[Device, Device] = {}
"""One object for each device, so that the native code can compare them by identity."""


def flatten(tensor: Tensor, operation: str, parameter: str) -> tuple[Tensor, Device, int, int, int]:
    """Returns a flat view of its bytes, and its device, address, size and native dtype.

    Writing through the view leaves the tensor's version alone, as writing to host memory does.
    """
    device = _devices.get(tensor.device) or _check_device(tensor.device, operation, parameter)
    if expected := _expected_of(tensor):
        shown = f"a {type(tensor).__name__} of {tensor.dtype} on {device}"
        raise InvalidArgument(f"{operation}: {parameter} is {shown}; expected {expected}")
    size = tensor.nbytes
    if not size:
        flat = None
    elif tensor.is_inference() or torch.is_inference_mode_enabled():
        # A view would be an inference tensor, which other threads may not write.
        with torch.inference_mode(False):
            start = tensor.storage_offset() * tensor.itemsize
            flat = torch.empty(0, dtype=torch.uint8, device=device)
            flat.set_(tensor.untyped_storage(), start, (size,), (1,))
    else:
        flat = tensor.data.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return flat, device, tensor.data_ptr(), size, _native_dtype(tensor.dtype) or 0


def _check_device(device: Device, operation: str, parameter: str) -> Device:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device.type:
        found = f", which is {accelerator.type}" if accelerator else ", and it has none"
        raise InvalidArgument(
            f"{operation}: {parameter} is a tensor on {device}; expected one on the CPU or on "
            f"PyTorch's accelerator{found}"
        )
    return _devices.setdefault(device, device)


def _expected_of(tensor: Tensor) -> str | None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a dense tensor; use to_dense() or dequantize()"
    if not tensor.is_contiguous():
        return "C-contiguous memory, as it is never copied to fit; use Tensor.contiguous"
    if _native_dtype(tensor.dtype) is None:
        return "a dtype that DLPack has; view it as torch.uint8"
    if tensor.numel() and not (tensor.data_ptr() and tensor.untyped_storage().nbytes()):
        return "a tensor that has memory of its own; for a DTensor, use to_local()"
    admit = vendors.ADMIT.get(tensor.device.type)
    return admit(tensor) if admit else None


@cache
def _native_dtype(dtype: Any) -> int | None:
    """The same as a CPU tensor's, so that the two ends of a message may differ in location."""
    try:
        return _native.dtype_of(torch.empty(1, dtype=dtype, device="cpu"))
    except InvalidArgument:
        return None
