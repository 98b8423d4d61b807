"""What a sample has gathered of each rank, and of each node's clock."""

import math
from dataclasses import dataclass, field, replace

from ranklink.spans import ENTRY
from ranklinkd.core.records.activity import RUNNING
from ranklinkd.core.records.timelines import NO_DATA, RankTrace, Reading
from ranklinkd.core.state.tables import Generation


@dataclass(slots=True)
class Clock:
    """A node's clock, as the quickest round trip shows it. It was read during that trip."""

    offset: float = 0.0
    error: float = math.inf

    def observe(self, asked_at: float, clock: float, answered_at: float) -> None:
        if (error := (answered_at - asked_at) / 2) < self.error:
            self.offset, self.error = clock - (asked_at + error), error


@dataclass(slots=True)
class Track:
    clock: Clock
    first: Reading
    last: Reading
    first_at: float
    last_at: float
    """When the two were read, on their node's clock."""
    pieces: list[bytes] = field(default_factory=list)
    kept: int = 0

    @property
    def seconds(self) -> float:
        return self.last_at - self.first_at

    def add(self, reading: Reading, at: float) -> None:
        if count := len(reading.spans) // ENTRY.size:
            self.pieces.append(reading.spans[: count * ENTRY.size])
            self.kept += count
        self.last, self.last_at = replace(reading, spans=b""), at


def trace_of(generation: Generation, rank: int, track: Track | None, began: float) -> RankTrace:
    """`began` is the start of the sample, on this node's clock."""
    node, pid = generation.node_of(rank), generation.roster.members[rank].pid
    state = RUNNING if track and track.seconds > 0 else NO_DATA
    if rank in generation.gone:
        state = generation.departure_cause(rank)
    if track is None:
        return RankTrace(rank, node, pid, state)
    missed = max(track.last.cursor - track.first.cursor - track.kept, 0)
    origin = began + track.clock.offset + track.last.clock_offset
    return RankTrace(rank, node, pid, state, tuple(track.pieces), missed, origin, track.clock.error)
