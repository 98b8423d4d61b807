"""The test process of `single_copy`. It runs as a script, so that it starts quickly.

With no arguments, it prints an address in its memory and waits for its input to end. Given a pid
and an address, it prints two errnos: for reading its own memory, and for reading that address.
"""

import ctypes
import os
import sys

_Iovec = ctypes.c_size_t * 2


def _read(pid: int, address: int) -> int:
    into = ctypes.c_uint64()
    size = ctypes.sizeof(into)
    local, remote = _Iovec(ctypes.addressof(into), size), _Iovec(address, size)
    one, no_flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    libc = ctypes.CDLL(None, use_errno=True)
    got = libc.process_vm_readv(pid, local, one, remote, one, no_flags)
    return 0 if got == size else ctypes.get_errno()


if __name__ == "__main__":
    word = ctypes.c_uint64()
    if sys.argv[1:]:
        print(_read(os.getpid(), ctypes.addressof(word)), _read(*map(int, sys.argv[1:])))
    else:
        print(ctypes.addressof(word), flush=True)
        sys.stdin.read()
