"""Reads in /proc whether a peer on this machine has ended, for when no daemon can say."""

from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from ranklink._state.job import Job
from ranklink.v1.types_pb2 import Channel

# Positions in /proc/PID/stat, counted from the field after the command's name.
_FLAGS = 6
_START_TIME = 19
_PF_EXITING = 0x4


class LocalProcesses:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._seen: dict[int, str] = {}
        """The ticket of each rank whose process has been seen. A replacement has another."""

    def look_for(self, channel: Channel) -> None:
        """The peer may be in another PID namespace, so a missing pid counts only if seen first."""
        members, peer = self._job.roster.members, channel.peer
        if self._seen.get(peer) != members[peer].ticket:
            is_near = members[peer].site == members[channel.rank].site or _is_loopback(channel)
            with suppress(OSError):
                if is_near and self._stat(peer):
                    self._seen[peer] = members[peer].ticket

    def pid_of(self, rank: int) -> int | None:
        """None unless that pid names the rank's process here."""
        member = self._job.roster.members[rank]
        return member.pid if self._seen.get(rank) == member.ticket else None

    def has_ended(self, rank: int) -> bool:
        if not self.pid_of(rank):
            return False
        try:
            fields = self._stat(rank)
        except OSError:
            return False
        return not fields or bool(int(fields[_FLAGS]) & _PF_EXITING)

    def _stat(self, rank: int) -> list[bytes]:
        """Empty if the process has gone."""
        member = self._job.roster.members[rank]
        try:
            fields = Path(f"/proc/{member.pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            return []
        return fields if fields and int(fields[_START_TIME]) == member.started else []


def _is_loopback(channel: Channel) -> bool:
    with suppress(IndexError, ValueError):
        return ip_address(channel.paths[0].remote.address).is_loopback
    return False
