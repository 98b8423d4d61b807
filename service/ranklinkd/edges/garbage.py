"""Keeps Python's full collections, which stop the daemon, from walking its tables as they grow."""

import asyncio
import gc
import sys

from ranklinkd.core.node import Node

# Young collections stay short, and a batch's own objects are mostly freed before one comes.
_THRESHOLDS = 10_000, 2, 2**31 - 1
_CHECK_SECONDS = 1.0
# More than a channel end with no regions takes.
_BLOCKS_PER_END = 20
_GROWTH = 1.25


async def collect(node: Node) -> None:
    """Collects in full only when the heap has grown by more than the channels account for."""

    def other_blocks() -> int:
        ends = sum(lease.channel_count for lease in node.jobs.leases.values())
        return sys.getallocatedblocks() - _BLOCKS_PER_END * ends

    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    least = settled = other_blocks()
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        if (blocks := other_blocks()) > _GROWTH * settled:
            gc.collect()
            settled = other_blocks()
        settled = max(min(settled, blocks), least)
