"""The descriptors that a rank gets with a channel."""

import fcntl
import os
import resource
import socket
from contextlib import ExitStack

from ranklink._linux import F_ADD_SEALS, F_SEAL_GROW, F_SEAL_SEAL, F_SEAL_SHRINK, memfd_create

# Room for the ranks' layout, which is theirs to define. Pages cost nothing until they are used.
_SEGMENT_BYTES = 4 << 20


class Descriptors:
    def __init__(self, *numbers: int) -> None:
        self.numbers = numbers

    def close(self) -> None:
        numbers, self.numbers = self.numbers, ()
        for number in numbers:
            os.close(number)


def close(descriptors: object) -> None:
    """Closes descriptors that the core hands back. It holds them as plain objects."""
    if isinstance(descriptors, Descriptors):
        descriptors.close()


def gather(*parts: object) -> Descriptors:
    """Joins descriptors that the core hands back."""
    return Descriptors(
        *(n for part in parts if isinstance(part, Descriptors) for n in part.numbers)
    )


def can_share_memory() -> bool:
    """The limit on file size applies to a memfd too."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return limit == resource.RLIM_INFINITY or limit >= _SEGMENT_BYTES


def shared_memory() -> tuple[Descriptors, Descriptors]:
    """A memfd and a socket for each end.

    The daemon never touches the memory, so it is charged to the ranks. The seals keep either from
    shrinking it under the other.
    """
    with ExitStack() as stack:
        memfd = memfd_create("ranklink-channel")
        stack.callback(os.close, memfd)
        os.ftruncate(memfd, _SEGMENT_BYTES)
        seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL
        fcntl.fcntl(memfd, F_ADD_SEALS, seals)
        one, other = map(stack.enter_context, socket.socketpair(type=socket.SOCK_SEQPACKET))
        copy = os.dup(memfd)
        stack.pop_all()
    return Descriptors(memfd, one.detach()), Descriptors(copy, other.detach())
