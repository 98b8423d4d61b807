"""The default node name, which must outlive a restart: ranks refuse a daemon that has another."""

import os
import socket
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_MACHINE_ID = Path("/etc/machine-id")
_SEED_FILE = "name-seed"
_MAX_SEED_BYTES = 1 << 20

Addresses = tuple[tuple[str, int], ...]


def default_name(run_dir: Path, addresses: Addresses) -> str:
    """Different for two daemons on one machine.

    The first release hashed the listen addresses, and its nodes must keep their names. So the hash
    still has addresses, but they are those that the run directory was first used with.
    """
    machine = b""
    with suppress(OSError):
        machine = _MACHINE_ID.read_bytes()
    host = os.fsencode(socket.gethostname()).decode(errors="replace")
    identity = f"({machine!r}, {str(run_dir.resolve())!r}, {_seed(run_dir) or repr(addresses)})"
    return f"{host}-{sha256(identity.encode()).hexdigest()[:6]}"


def keep_default_name(run_dir: Path, addresses: Addresses) -> None:
    """For the owner of the run directory. A full disk need not stop the daemon."""
    if not _seed(run_dir):
        with suppress(OSError), open(run_dir / _SEED_FILE, "w", opener=_open) as file:
            file.write(repr(addresses))


def _seed(run_dir: Path) -> str:
    with suppress(OSError), open(run_dir / _SEED_FILE, "rb", opener=_open) as file:
        return file.read(_MAX_SEED_BYTES).decode(errors="replace")
    return ""


def _open(path: str, flags: int) -> int:
    # Anyone may read it, so that `--check` prints the same name for every user.
    return os.open(path, flags | os.O_NOFOLLOW, 0o644)
