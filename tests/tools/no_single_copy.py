"""Runs a command under a seccomp filter: no_single_copy.py deny|kill COMMAND..."""

import ctypes
import errno
import os
import platform
import struct
import sys

PROCESS_VM_READV = {"x86_64": 310, "aarch64": 270}[platform.machine()]
VERDICTS = {"deny": 0x0005_0000 | errno.EPERM, "kill": 0x8000_0000, "allow": 0x7FFF_0000}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
SET_NO_NEW_PRIVS, SET_SECCOMP, MODE_FILTER = 38, 22, 2

if __name__ == "__main__":
    steps = [
        (LOAD, 0, 0, 0),
        (JUMP_IF_EQUAL, 0, 1, PROCESS_VM_READV),
        (RETURN, 0, 0, VERDICTS[sys.argv[1]]),
        (RETURN, 0, 0, VERDICTS["allow"]),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(SET_SECCOMP, ctypes.c_ulong(MODE_FILTER), program) == 0
    os.execvp(sys.argv[2], sys.argv[2:])
