"""System calls and constants that `os` and `fcntl` lack in a Python built against an old glibc.

conda's Python is such a build.
"""

import ctypes
import os

F_ADD_SEALS, F_GET_SEALS = 1033, 1034
F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1, 2, 4

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
# glibc has no wrapper before 2.36. The number is the same on x86, Arm, Power and RISC-V.
_SYS_PIDFD_OPEN = 434

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    """The memfd is closed on exec, and can be sealed. Raises OSError."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def pidfd_open(pid: int) -> int:
    """Raises OSError."""
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
