"""What a node holds of the round that its job has yet to decide. core/recovery/ writes it."""

from dataclasses import dataclass, field

from ranklinkd.core.context import Timer
from ranklinkd.core.records.messages import Ballot, Poll
from ranklinkd.core.records.votes import Candidate, Vote


@dataclass(eq=False, slots=True)
class Voter:
    """A Vote call that waits for the decision."""

    call: int
    vote: Vote
    since: float


@dataclass(eq=False, slots=True)
class Round:
    voters: dict[int, Voter] = field(default_factory=dict)
    is_polled: bool = False
    sent: tuple[str, Ballot] | None = None
    """The last ballot, and the node that it went to."""
    early: dict[str, Poll | Ballot] = field(default_factory=dict)
    """By node, messages that follow a decision which this node has not adopted."""
    is_scheduled: bool = False
    timer: Timer | None = None
    unlinked: dict[str, int] = field(default_factory=dict)
    """For each node that the round needs, how many checks in a row have found no link to it."""

    # At the coordinator, by node.
    ballots: dict[str, Ballot] = field(default_factory=dict)
    polled: dict[str, int] = field(default_factory=dict)
    """How many departures the last Poll listed."""
    candidates: dict[str, tuple[Candidate, ...]] = field(default_factory=dict)
    has_sought: bool = False
    """Whether it has asked for replacements since the last check."""
