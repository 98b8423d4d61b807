"""What PyTorch lets an accelerator leave out. Older torch_npu has only its module's streams."""

from functools import cache
from typing import Any

import torch

from ranklink._device.tensors import Device


def new_stream(device: Device) -> Any:
    try:
        return torch.Stream(device)
    except RuntimeError as error:
        if not _is_unsupported(error):
            raise
    return torch.get_device_module(device).Stream(device)


@cache
def queries_streams(device: Device) -> bool:
    try:
        torch.accelerator.current_stream(device.index).query()
    except RuntimeError as error:
        if not _is_unsupported(error):
            raise
        return False
    return True


@cache
def records_streams(device: Device) -> bool:
    """A device whose allocator does not cache may lack `record_stream`."""
    key = torch._C._dispatch_key_for_device(device.type)
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key("aten::record_stream", key))


def _is_unsupported(error: RuntimeError) -> bool:
    """Only its words tell this from a device's error."""
    return "Backend doesn't support" in str(error)
