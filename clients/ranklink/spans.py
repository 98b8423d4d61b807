"""Reads the entries of a rank's timeline, as `TraceJob` gives them. docs/wire.md has the layout."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

ENTRY = struct.Struct("<6QiB??x")
OPERATIONS = (
    *("send", "recv", "put", "get", "notify", "wait", "barrier"),
    *("create_channel", "update_mem", "destroy", "run", "all_reduce", "reduce", "broadcast"),
    *("all_gather", "reduce_scatter", "gather", "scatter", "all_to_all"),
)
"""By the number that a page gives each."""
_COLLECTIVES = {"barrier", *OPERATIONS[OPERATIONS.index("run") :]}


class Span(NamedTuple):
    """An operation that has ended, or a large message within a collective."""

    start: float
    end: float
    operation: str
    context: int
    tag: int
    """Of a collective, its number in its group."""
    nbytes: int
    peer: int
    has_failed: bool
    is_step: bool

    @property
    def is_collective(self) -> bool:
        return self.operation in _COLLECTIVES


def parse(entries: bytes, origin: float) -> Iterator[Span]:
    """Times are seconds from `origin`. A rank can write anything, so bad entries are left out."""
    for _, start, end, context, tag, nbytes, peer, kind, failed, step in ENTRY.iter_unpack(entries):
        if kind < len(OPERATIONS) and start <= end:
            times = start / 1e9 - origin, end / 1e9 - origin
            yield Span(*times, OPERATIONS[kind], context, tag, nbytes, peer, failed, step)
