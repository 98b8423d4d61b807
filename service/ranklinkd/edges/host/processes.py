"""What /proc says about a process."""

from pathlib import Path

# Positions in /proc/PID/stat, counted from the field after the command's name.
_STATE = 0
_START_TIME = 19


def _stat(pid: int) -> list[bytes]:
    """Empty if the process has gone, or is hidden from this user."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def start_time(pid: int) -> int:
    """In clock ticks since boot; 0 if unknown."""
    return int(fields[_START_TIME]) if (fields := _stat(pid)) else 0


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process."""
    return bool(fields := _stat(pid)) and fields[_STATE] in (b"T", b"t")
