"""The cluster key's file: a line of 64 hex digits, or two during a rotation, and # comments."""

import os
import shlex
import stat
import string
from pathlib import Path

from ranklink.errors import InvalidArgument, PermissionDenied

_KEY_DIGITS = 64
_MAX_FILE_BYTES = 64 * 1024
_MAX_KEYS = 2
_EXPECTED = (
    f"expected a line of {_KEY_DIGITS} hex digits, as `ranklink keygen FILE` writes, "
    "or two during a rotation"
)


def read_keys(path: Path) -> tuple[bytes, ...]:
    """One or two keys of 32 bytes. No error quotes the file's contents.

    Raises PermissionDenied if the file is open to other users or closed to this one, and
    InvalidArgument if it is missing or malformed.
    """
    text = _read_private(path).decode("utf-8-sig", errors="replace")
    lines = ("".join(line.partition("#")[0].split()) for line in text.splitlines())
    filled = [(number, line) for number, line in enumerate(lines, 1) if line]
    if not filled:
        raise _malformed(path, "holds no key")
    for number, line in filled:
        if not set(line) <= set(string.hexdigits):
            raise _malformed(path, f"has a character that is not a hex digit on line {number}")
        if len(line) != _KEY_DIGITS:
            raise _malformed(path, f"has {len(line)} digits on line {number}")
    if len(filled) > _MAX_KEYS:
        raise _malformed(path, f"has a third key on line {filled[_MAX_KEYS][0]}")
    return tuple(bytes.fromhex(line) for _, line in filled)


def _read_private(path: Path) -> bytes:
    try:
        # O_NONBLOCK, or opening a FIFO would wait for a writer.
        with open(path, "rb", opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)) as file:
            _check_mode(path, os.fstat(file.fileno()).st_mode)
            data = file.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise InvalidArgument(
            f"key file {path} does not exist; copy it from another node of the cluster, or start "
            f"a new cluster with `ranklink keygen {shlex.quote(str(path))}`"
        ) from None
    except PermissionError:
        raise PermissionDenied(
            f"key file {path} cannot be read by uid {os.geteuid()}; run "
            f"`chown {os.geteuid()} {shlex.quote(str(path))}` and check its directories' modes"
        ) from None
    except OSError as error:
        raise _malformed(path, f"cannot be read ({error.strerror})") from None
    if len(data) > _MAX_FILE_BYTES:
        raise _malformed(path, f"is larger than {_MAX_FILE_BYTES // 1024} KiB")
    return data


def _check_mode(path: Path, mode: int) -> None:
    if not stat.S_ISREG(mode):
        raise _malformed(path, "is not a regular file")
    # systemd grants a credential to its service by an ACL, whose mask shows as the group's bits.
    is_credential = str(path.parent) == os.environ.get("CREDENTIALS_DIRECTORY")
    if mode & (stat.S_IRWXO if is_credential else stat.S_IRWXG | stat.S_IRWXO):
        raise PermissionDenied(
            f"key file {path} has mode {stat.S_IMODE(mode):04o}, which gives other users access; "
            f"run `chmod 600 {shlex.quote(str(path))}`"
        )


def _malformed(path: Path, problem: str) -> InvalidArgument:
    return InvalidArgument(f"key file {path} {problem}; {_EXPECTED}")
