"""Runs Python's full collections only when needed, since each one pauses the daemon."""

import asyncio
import gc
import sys
from collections.abc import Callable

from ranklinkd.core.node import Node

# Automatic full collections are off. A batch's objects are mostly freed before a young one runs.
THRESHOLDS = 10_000, 2, 2**31 - 1
_CHECK_SECONDS = 1.0
# Estimates of allocated blocks. This one is an upper bound for an end with no regions.
_BLOCKS_PER_END = 20
# This includes the region's copy at the other end.
_BLOCKS_PER_REGION = 8
_BLOCKS_PER_CALL = 300
_BLOCKS_PER_GATHERED_RANK = 24
# This includes a share of its node's site.
_BLOCKS_PER_MEMBER = 8
_BLOCKS_PER_LINK = 200
_BUSY_BYTES = 8 << 20
_GROWTH = 1.25
# About 20 MiB, which is not worth a pause.
_SLACK_BLOCKS = 250_000
_BUSY_SLACK_BLOCKS = 16 * _SLACK_BLOCKS


async def collect(node: Node, call_count: Callable[[], int], call_bytes: Callable[[], int]) -> None:
    """Collects in full only when the heap has grown by more than the tables account for."""

    def unexplained_blocks() -> int:
        held = sum(
            _BLOCKS_PER_END * lease.channel_count + _BLOCKS_PER_REGION * lease.region_count
            for lease in node.jobs.leases.values()
        )
        jobs = *node.jobs.running.values(), *node.jobs.ended.values()
        held += _BLOCKS_PER_MEMBER * sum(each.size for each in jobs)
        held += (
            _BLOCKS_PER_GATHERED_RANK * node.ranks_gathered + _BLOCKS_PER_LINK * node.links.count
        )
        return sys.getallocatedblocks() - held - _BLOCKS_PER_CALL * call_count()

    gc.freeze()
    gc.set_threshold(*THRESHOLDS)
    at_start = baseline = unexplained_blocks()
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        # Work in progress holds many live objects that the tables do not show.
        is_busy = node.is_busy or call_bytes() > _BUSY_BYTES
        slack = _BUSY_SLACK_BLOCKS if is_busy else _SLACK_BLOCKS
        if (blocks := unexplained_blocks()) > _GROWTH * baseline + slack:
            gc.collect()
            baseline = unexplained_blocks()
        baseline = max(min(baseline, blocks), at_start)
