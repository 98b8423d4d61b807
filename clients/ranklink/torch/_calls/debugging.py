"""`monitored_barrier`, and the check of TORCH_DISTRIBUTED_DEBUG=DETAIL."""

import time
from contextlib import suppress
from typing import cast

import numpy as np

from ranklink._async.steps import run
from ranklink._ops.running_transfer import Transfer
from ranklink.errors import Error, Mismatch, Timeout
from ranklink.group import Group
from ranklink.torch._calls.collectives import Call, Steps

# PyTorch's tags have 32 bits, so its messages never have these.
_FIRST_BARRIER_TAG = 1 << 32
_DESCRIPTION_BYTES = 256


def monitored_barrier(
    group: Group, number: int, seconds: float, group_seconds: float, *, wait_all_ranks: bool
) -> None:
    """Rank 0 waits for the others, and tells them who is missing. A failure breaks nothing."""
    tag, missing = _FIRST_BARRIER_TAG + number, np.zeros(group.size, bool)
    cause: Error | None = None
    if group.rank:
        group.send(b"", 0, tag, timeout=group_seconds)
        group.recv(missing, 0, tag, timeout=group_seconds)
    else:
        deadline, others = time.monotonic() + seconds, range(1, group.size)
        for rank, arrival in [(rank, group.irecv(bytearray(), rank, tag)) for rank in others]:
            try:
                run(cast(Transfer, arrival._operation).finish(deadline))
            except Error as failure:
                missing[rank], cause = True, cause or failure
        for rank in others:
            with suppress(Error):
                group.isend(missing, rank, tag)
    if ranks := np.flatnonzero(missing).tolist():
        # The wording is Gloo's, which programs and people search for.
        who = f"Ranks {', '.join(map(str, ranks))}" if wait_all_ranks else f"Rank {ranks[0]}"
        within = "" if group.rank else f" in {seconds * 1000:.0f} ms"
        text = f"[Rank {group.rank}]: {who} failed to pass monitoredBarrier{within}"
        error = cause.reworded(f"{text}: {cause}") if cause else Timeout(text)
        error.ranks = [group._communicator.ranks[rank] for rank in ranks]
        raise error


def compare_calls(call: Call, description: str) -> Steps:
    """Raises Mismatch unless all ranks give the same description. Signatures lack shapes."""
    mine = description.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
    everyone = np.empty((call.group.size, _DESCRIPTION_BYTES), np.uint8)

    def check() -> None:
        rank = call.group.rank
        for other, theirs in enumerate(map(bytes, everyone)):
            if theirs != mine:
                raise Mismatch(
                    f"Detected mismatch between collectives on ranks. Rank {rank} is running "
                    f"{description}, but rank {other} is running {theirs.decode().rstrip()}",
                    ranks=sorted([rank, other]),
                )

    call.on_success(check)
    yield call.group.all_gather, everyone, mine
