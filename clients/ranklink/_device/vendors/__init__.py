"""What is particular to one kind of accelerator. Importing it does not import PyTorch."""

from collections.abc import Callable
from typing import Any

from ranklink._device.vendors import npu

ADMIT: dict[str, Callable[[Any], str | None]] = {"npu": npu.admit}
"""By device type. Each takes a new buffer's tensor and, to refuse it, says what was expected."""
