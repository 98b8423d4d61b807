"""What is read from ranks' timelines, and what is made of it. Each mirrors a protobuf message."""

from dataclasses import dataclass

NO_DATA = "no_data"


@dataclass(frozen=True, slots=True)
class Cursor:
    rank: int
    number: int
    limit: int


@dataclass(frozen=True, slots=True)
class Reading:
    rank: int
    pid: int
    operations: int = 0
    bytes_out: int = 0
    bytes_in: int = 0
    waited: float = 0.0
    """Seconds that it has been blocked in operations."""
    queued: float = 0.0
    """Seconds that it has waited for a core."""
    clock_offset: float = 0.0
    """How far its clock is ahead of its daemon's."""
    cursor: int = 0
    """The number of the last span that was read or passed over."""
    spans: bytes = b""


@dataclass(frozen=True, slots=True)
class RankFigures:
    rank: int
    node: str
    pid: int
    state: str
    operations_per_second: float | None = None
    bytes_out_per_second: float | None = None
    bytes_in_per_second: float | None = None
    wait_share: float | None = None
    cpu_wait_share: float | None = None
    late_ms: float | None = None


@dataclass(frozen=True, slots=True)
class Straggler:
    rank: int
    node: str
    late_ms: float


@dataclass(frozen=True, slots=True)
class SlowLink:
    from_node: str
    to_node: str
    bytes_per_second: float
    busy_share: float


@dataclass(frozen=True, slots=True)
class Measurement:
    job: str
    seconds: float
    ranks: tuple[RankFigures, ...]
    stragglers: tuple[Straggler, ...]
    slow_links: tuple[SlowLink, ...]


@dataclass(frozen=True, slots=True)
class RankTrace:
    rank: int
    node: str
    pid: int
    state: str
    spans: tuple[bytes, ...] = ()
    missed: int = 0
    origin: float = 0.0
    clock_error: float = 0.0


@dataclass(frozen=True, slots=True)
class Trace:
    job: str
    seconds: float
    ranks: tuple[RankTrace, ...]
