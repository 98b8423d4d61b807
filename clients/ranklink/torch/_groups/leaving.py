"""Leaves the job when its process group ends, without stalling on sends that nobody receives.

On Gloo such a send is dropped. Here a late receiver still gets it, so a thread waits in the
background. Ranks that wait like this tell each other, or they would wait for each other.
"""

import threading
import time
from contextlib import suppress
from functools import partial

from ranklink._async.steps import poll, run
from ranklink.errors import Error
from ranklink.group import Group
from ranklink.torch._running import futures

# PyTorch's tags have 32 bits, so its messages never have this one.
_LEAVING_TAG = 1 << 62
_SEND_GRACE_SECONDS = 1.0

_threads: set[threading.Thread] = set()


def leave(group: Group, seconds: float) -> None:
    """`group` is the whole job's. Its collectives, and its subgroups', finish first."""
    member, deadline = group._member, time.monotonic() + seconds
    if member.runtime.is_closed:
        return
    run(poll(lambda: not any(each.native.is_busy() for each in member.groups), deadline))
    grace = min(deadline, time.monotonic() + _SEND_GRACE_SECONDS)
    if run(poll(lambda: not _receivers(group), grace)):
        _close(group, deadline)
    else:
        _threads.difference_update([each for each in _threads if not each.is_alive()])
        _threads.add(futures.start(partial(_close_after_sends, group, deadline)))


def wait_for_all() -> None:
    for thread in _threads.copy():
        thread.join()


def _receivers(group: Group) -> set[int]:
    """The ranks that have yet to receive a message from this one."""
    member = group._member
    with member.runtime.lock:
        peers = {*member.default_channels.requested(), *member.channels.defaults}
        return {p for p in peers if member.runtime.worker.default_channel(p).is_sending()}


def _close_after_sends(group: Group, deadline: float) -> None:
    with suppress(Error):
        has_left = {p: group.irecv(bytearray(), p, _LEAVING_TAG).done for p in _receivers(group)}
        for peer in list(group._member.channels.defaults):
            with suppress(Error):
                group.isend(b"", peer, _LEAVING_TAG)
        run(poll(lambda: all(has_left[p]() for p in _receivers(group) & {*has_left}), deadline))
    _close(group, 0 if _receivers(group) else deadline)


def _close(group: Group, deadline: float) -> None:
    group.close(timeout=max(deadline - time.monotonic(), 0))
