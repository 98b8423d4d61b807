"""Keeps Python's full collections, which stop the daemon, from walking its tables as they grow."""

import asyncio
import gc
import sys
from collections.abc import Callable

from ranklinkd.core.node import Node

# Young collections stay short, and a batch's own objects are mostly freed before one comes.
_THRESHOLDS = 10_000, 2, 2**31 - 1
_CHECK_SECONDS = 1.0
# More than a channel end with no regions takes.
_BLOCKS_PER_END = 20
# With its copy at the other end.
_BLOCKS_PER_REGION = 8
_BLOCKS_PER_CALL = 300
_BUSY_BYTES = 8 << 20
_GROWTH = 1.25
# About 20 MiB, which is not worth a pause.
_SLACK_BLOCKS = 250_000
_BUSY_SLACK_BLOCKS = 16 * _SLACK_BLOCKS


async def collect(node: Node, call_count: Callable[[], int], call_bytes: Callable[[], int]) -> None:
    """Collects in full only when the heap has grown by more than the tables account for."""

    def other_blocks() -> int:
        held = sum(
            _BLOCKS_PER_END * lease.channel_count + _BLOCKS_PER_REGION * lease.region_count
            for lease in node.jobs.leases.values()
        )
        return sys.getallocatedblocks() - held - _BLOCKS_PER_CALL * call_count()

    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    least = settled = other_blocks()
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        # Large work holds much that the tables do not show, and it would be walked for nothing.
        is_busy = node.is_busy or call_bytes() > _BUSY_BYTES
        slack = _BUSY_SLACK_BLOCKS if is_busy else _SLACK_BLOCKS
        if (blocks := other_blocks()) > _GROWTH * settled + slack:
            gc.collect()
            settled = other_blocks()
        settled = max(min(settled, blocks), least)
