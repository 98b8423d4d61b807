"""What a benchmark measures. Every rank has the same settings."""

import re
from argparse import ArgumentTypeError
from dataclasses import dataclass

from ranklink.errors import InvalidArgument

OPERATIONS = ("ping-pong", "put", "get", "put-batch", "get-batch", "all-reduce")
HOST_OPERATIONS = OPERATIONS[:2]
SIZES = (8, 4 << 10, 1 << 20, 64 << 20)

_DEVICE = re.compile(r"[a-z_][a-z0-9_]*(:(0|[1-9][0-9]{0,2}))?")


@dataclass(frozen=True)
class Settings:
    transports: list[str | None]
    """None leaves the choice to the daemon."""
    operations: list[str]
    sizes: list[int]
    seconds: float
    device: str | None
    table_devices: list[list[int]]
    """From the rank table, for each rank: its device id, and all those of its server."""


def check_size(size: int) -> None:
    if size % 2:
        expected = "an even number, since ranks are measured in pairs"
        raise InvalidArgument.of("bench", "the number of ranks", size, expected)


def device(text: str) -> str:
    name = text.strip().lower()
    if name.partition(":")[0] in ("cpu", "host", "meta"):
        raise ArgumentTypeError(f"{text!r} is not an accelerator; leave it out for host memory")
    if not _DEVICE.fullmatch(name):
        expected = "a type as PyTorch names it, perhaps with an index, such as cuda or npu:1"
        raise ArgumentTypeError(f"{text!r} is not a device; expected {expected}")
    return name
