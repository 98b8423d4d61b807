"""A job as one rank knows it: its ranks, where each runs, and which of them have gone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from ranklink._base import checks
from ranklink._native import Code
from ranklink.errors import (
    Cause,
    Error,
    InvalidArgument,
    Mismatch,
    PeerLost,
    StaleHandle,
    Unavailable,
)
from ranklink.v1.types_pb2 import Decision, Fault, Roster

_ERRORS = {Code.INVALID: InvalidArgument, Code.STALE: StaleHandle, Code.UNAVAILABLE: Unavailable}


@dataclass(eq=False, repr=False, kw_only=True)
class Job:
    name: str
    rank: int
    roster: Roster
    setup_timeout: float
    transfer_timeout: float

    def __post_init__(self) -> None:
        self.size = len(self.roster.members)
        self._gone: dict[int, Error] = {}
        self.gone: Mapping[int, Error] = self._gone
        """Why each rank has gone, earliest first. This rank is in it if it has lost its lease."""
        self.decision = self.roster.decision
        """The last one that this rank has carried out."""
        self.group_ranks: Sequence[int] = range(self.size)
        self.group_round = 0
        """The members of the job's newest group, and the round that has made it."""

    def adopt(self, decision: Decision, roster: Roster) -> None:
        self.decision, self.roster = decision, roster
        for rank in decision.replaced:
            del self._gone[rank]

    def start_group(self, decision: Decision) -> None:
        ranks, absent = range(self.size), set(decision.absent)
        self.group_ranks = [rank for rank in ranks if rank not in absent] if absent else ranks
        self.group_round = decision.round

    def replacement_ticket(self, rank: int) -> str:
        """Tells apart the processes that have had one rank. It is empty for the first."""
        member = self.roster.members[rank]
        return member.ticket if member.since else ""

    def departures(self) -> Iterator[Error]:
        """Why ranks have gone, apart from those that the job has gone on without."""
        absent = set(self.decision.absent)
        return (error for rank, error in self._gone.copy().items() if rank not in absent)

    def mark_gone(self, rank: int, error: Error) -> Error:
        """Returns the first error that was recorded for the rank."""
        return self._gone.setdefault(rank, error)

    def setup_deadline(self, operation: str, timeout: float | None) -> float:
        return checks.deadline(operation, timeout, self.setup_timeout)

    def node_of(self, rank: int) -> str:
        return self.roster.sites[self.roster.members[rank].site].node

    def blame(self, kind: type[Error], cause: str, rank: int, problem: str) -> Error:
        """An error that names a rank, with its node and pid."""
        return kind.about(rank, self.node_of(rank), self.roster.members[rank].pid, cause, problem)

    def error_of(self, failure: tuple[Code, bytes], peer: int) -> Error:
        """Translates the native failure of a channel to `peer`."""
        code, data = failure
        if code is Code.STATED:
            try:
                return Error.from_fault(Fault.FromString(data))
            except DecodeError:
                code, data = Code.PROTOCOL, b"a reason is not a Fault"
        text = data.decode(errors="replace")
        if code is Code.MISMATCH:
            return Mismatch(text, ranks=sorted((self.rank, peer)))
        if code in (Code.HANGUP, Code.CUT):
            return self.blame(PeerLost, Cause.LINK_DOWN, peer, f"cannot be reached: {text}")
        if code is Code.PROTOCOL:
            dropped = f"and rank {self.rank} dropped their channel, as its framing was broken"
            return self.blame(PeerLost, Cause.LINK_DOWN, peer, f"{dropped}: {text}")
        return _ERRORS[code](text, ranks=[peer])
