"""Phrases that several errors share."""

from collections.abc import Sequence

# An error travels in gRPC trailers, which clients cap at 8 KiB.
MOST_RANKS = 128
_MOST_NAMED = 16


def name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    named = ", ".join(map(str, ranks[:_MOST_NAMED]))
    return f"ranks {named}{' and more' if len(ranks) > _MOST_NAMED else ''}"
