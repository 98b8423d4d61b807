"""Phrases that several errors share."""

from collections.abc import Sequence

# An error travels in gRPC trailers, which clients cap at 8 KiB.
MAX_RANKS = 128
CANNOT_ENCRYPT = (
    "cannot encrypt: its library or its daemon is of an older release, or lacks OpenSSL; "
    "run `ranklink doctor` there"
)
_MAX_NAMED = 16


def name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    named = ", ".join(map(str, ranks[:_MAX_NAMED]))
    return f"ranks {named}{' and more' if len(ranks) > _MAX_NAMED else ''}"
