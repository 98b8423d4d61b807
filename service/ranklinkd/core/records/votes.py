"""What ranks vote for in a round, and who may replace a lost one. job.proto explains the fields."""

from dataclasses import dataclass
from enum import StrEnum

from ranklinkd.core.records.values import Member, Site


class Proposal(StrEnum):
    AGREE = "agree"
    SHRINK = "shrink"
    RECOVER = "recover"
    RESUME = "resume"


@dataclass(frozen=True, slots=True)
class Vote:
    rank: int
    proposal: Proposal
    flag: bool = True
    exclude: tuple[int, ...] = ()
    absent: tuple[int, ...] = ()
    broken: tuple[int, ...] = ()
    is_overdue: bool = False
    """Whether its call has timed out, and only waits to hear whom to blame."""


@dataclass(frozen=True, slots=True)
class Candidate:
    """A process that waits to take a lost rank's number."""

    rank: int
    site: Site
    member: Member
