"""Detects the cgroup freezer, which `docker pause` and Slurm use and /proc shows as sleep."""

from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def is_frozen(pid: int) -> bool:
    """False if this daemon cannot see the process's cgroup."""
    for line in _read(Path(f"/proc/{pid}/cgroup")).split("\n")[:-1]:
        _, controllers, path = line.split(":", 2)
        if path.startswith("/.."):
            continue  # It is outside this daemon's cgroup namespace.
        if controllers == "freezer":
            if _read(_ROOT / f"freezer{path}/freezer.state").strip() in ("FROZEN", "FREEZING"):
                return True
        elif not controllers:
            # Version 2 is mounted at the root, or beside the version 1 controllers.
            for mount in (_ROOT, _ROOT / "unified"):
                if "frozen 1" in _read(mount / f".{path}/cgroup.events"):
                    return True
    return False


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("utf-8", "surrogateescape")
    return ""
