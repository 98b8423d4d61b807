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


def seconds_queued(pid: int) -> float:
    """How long its main thread has been ready to run without a core; 0 if unknown."""
    try:
        return int(Path(f"/proc/{pid}/schedstat").read_bytes().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0


def clock_offset(pid: int) -> float:
    """How far a time namespace puts its monotonic clock ahead of this process's; 0 if unknown."""
    try:
        return _monotonic_offset(pid) - _monotonic_offset("self")
    except (OSError, ValueError):
        return 0.0


def _monotonic_offset(process: int | str) -> float:
    _, seconds, nanoseconds, *_ = Path(f"/proc/{process}/timens_offsets").read_bytes().split()
    return int(seconds) + int(nanoseconds) / 1e9
