"""What ranks are doing. Each value mirrors a message of diagnosis.proto."""

from dataclasses import dataclass
from typing import NamedTuple

RUNNING = "running"
JOINING = "joining"
RECONNECTING = "reconnecting"


@dataclass(frozen=True, slots=True)
class Wait:
    operation: str
    peers: tuple[int, ...] = ()
    detail: str = ""
    collective: int = 0
    one_sided: bool = False
    seconds: float = 0.0
    lapsed: float | None = None
    stalled: float | None = None


@dataclass(frozen=True, slots=True)
class Operation:
    number: int
    operation: str
    peer: int
    tag: int
    nbytes: int
    outcome: str
    seconds_ago: float


@dataclass(frozen=True, slots=True)
class Activity:
    operations: int = 0
    failures: int = 0
    bytes_out: int = 0
    bytes_in: int = 0
    collectives: int = 0
    waits: tuple[Wait, ...] = ()
    history: tuple[Operation, ...] = ()
    silent_peers: tuple[int, ...] = ()
    running: tuple[Wait, ...] = ()
    quiet: float | None = None


@dataclass(frozen=True, slots=True)
class RankState:
    rank: int
    node: str
    pid: int
    state: str
    activity: Activity | None = None
    waiting_for: tuple[int, ...] = ()
    farewell: str = ""


@dataclass(frozen=True, slots=True)
class Culprit:
    rank: int
    node: str
    pid: int
    cause: str
    detail: str


@dataclass(frozen=True, slots=True)
class Observation:
    """What an edge has seen of a process."""

    is_stopped: bool
    activity: Activity | None


class Progress(NamedTuple):
    """The little of a page that tells whether its rank is moving."""

    idle: float
    """Seconds since it last moved a byte, started an operation or began to wait."""
    is_waiting: bool
    has_failed: bool
    """Whether its last call has failed or timed out."""
