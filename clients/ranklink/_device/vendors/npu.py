"""torch_npu's tensors: their formats, and the allocator's blocks that hold them."""

import sys
from contextlib import suppress
from typing import Any

from ranklink import _native

_ND = 2
# NCHW, ND and NCDHW. The others are tiled and padded, though the tensor's strides do not show it.
_ROW_MAJOR = (0, _ND, 30)

_tracks_blocks = False


def track_blocks() -> None:
    """From now on, the block of each buffer is declared to the `ascend` transport."""
    global _tracks_blocks
    _tracks_blocks = True


def admit(tensor: Any) -> str | None:
    if not tensor.numel():
        return None
    torch_npu = sys.modules.get("torch_npu")
    if torch_npu and (layout := int(torch_npu.get_npu_format(tensor))) not in _ROW_MAJOR:
        return (
            f"a row-major tensor, not one in NPU format {layout}; "
            f"use torch_npu.npu_format_cast(tensor, {_ND})"
        )
    if _tracks_blocks and not _native.knows_npu_block(address := tensor.data_ptr()):
        # A pluggable allocator has no snapshot, and its tensors are staged.
        with suppress(RuntimeError):
            _declare_block(address)
    return None


def _declare_block(address: int) -> None:
    """Only this one: the tensor keeps it from being freed, while any other may go at any moment."""
    for segment in sys.modules["torch"].npu.memory_snapshot():
        start, size = segment["address"], segment["total_size"]
        if start <= address < start + size:
            # Its pages are unmapped one by one, and nothing announces that.
            obstacle = "it is in an expandable segment" if segment.get("is_expandable") else ""
            _native.declare_npu_block(start, size, segment["device"], obstacle)
