"""Write a new cluster key. Give every node's daemon the same one."""

import os
import secrets
from argparse import Namespace
from pathlib import Path

from ranklink.cli.output import printable
from ranklink.errors import InvalidArgument

_KEY_BYTES = 32
_OWNER_ONLY = 0o600


def main(arguments: Namespace) -> int:
    write_key(arguments.file)
    print(f"wrote {printable(arguments.file)}; copy it to every node, and keep it private")
    return 0


def write_key(path: Path) -> None:
    """Creates `path`, holding a random key that only its owner can read.

    Raises InvalidArgument, and leaves things as they were, if it exists or cannot be written.
    """
    try:
        _create(path, secrets.token_hex(_KEY_BYTES) + "\n")
    except FileExistsError:
        raise InvalidArgument(
            f"keygen: {path} already exists, and a key is never overwritten; "
            "name a new file, or remove this one first"
        ) from None
    except OSError as error:
        raise InvalidArgument(
            f"keygen: cannot write {path}: {error.strerror}; "
            "name a file in an existing directory that you can write to"
        ) from None


def _create(path: Path, text: str) -> None:
    # O_EXCL also refuses to follow a symbolic link.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _OWNER_ONLY)
    try:
        with os.fdopen(descriptor, "w", encoding="ascii") as file:
            # The umask may have taken away the owner's own bits.
            os.fchmod(descriptor, _OWNER_ONLY)
            file.write(text)
            file.flush()
            os.fsync(descriptor)
    except BaseException:
        path.unlink()
        raise
