"""Snapshots of the core's state for callers. Each mirrors a message of the public API."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ranklink.errors import Error
from ranklinkd.core.records.activity import Culprit, RankState
from ranklinkd.core.records.values import Decision, Endpoint, Labels, Path, Region, Roster
from ranklinkd.core.work import Steps


@dataclass(frozen=True, slots=True)
class Joined:
    lease: str
    lease_ttl: float
    roster: Roster


class Departure(NamedTuple):
    rank: int
    fault: Error


@dataclass(frozen=True, slots=True)
class Voted:
    decision: Decision
    roster: Roster | None
    departures: tuple[Departure, ...]


@dataclass(frozen=True, slots=True)
class Listening:
    endpoint: Endpoint
    holders: int


class ChannelReport(NamedTuple):
    id: str
    name: str
    job: str
    generation: str
    rank: int
    peer: int
    role: str
    engine: str
    tag: str
    reuse_index: int
    automatic: bool
    transport: str
    state: str
    local: Endpoint
    remote: Endpoint
    local_regions: tuple[Region, ...]
    local_version: int
    remote_regions: tuple[Region, ...]
    remote_version: int
    data_path: bool
    note: str
    paths: tuple[Path, ...]
    heals: bool
    encrypted: bool


class ChannelBrief(NamedTuple):
    """A Channel with no other field set."""

    id: str
    transport: str


class Created(NamedTuple):
    channel: ChannelReport | ChannelBrief
    reused: bool


@dataclass(frozen=True, slots=True)
class PairReport:
    peer: int
    local: Endpoint
    remote: Endpoint
    channels: dict[str, Iterator[Steps[ChannelReport]]]


@dataclass(frozen=True, slots=True)
class RankStatus:
    rank: int
    pid: int
    state: str
    channels: int = 0
    notes: tuple[str, ...] = ()
    started: int = 0
    """In clock ticks since boot. The API has the age in its place."""


@dataclass(frozen=True, slots=True)
class JobStatus:
    name: str
    generation: str
    world_size: int
    ranks: tuple[RankStatus, ...]
    uids: tuple[int, ...] = ()
    nodes: int = 0
    notes: tuple[str, ...] = ()
    labels: Labels = ()
    stalled: bool = False
    encrypted: bool = False


@dataclass(frozen=True, slots=True)
class ListenerStatus:
    address: str
    port: int
    on_demand: bool
    holders: int


@dataclass(frozen=True, slots=True)
class LinkStatus:
    node: str
    state: str
    detail: str
    encrypted: bool = False


@dataclass(frozen=True, slots=True)
class Totals:
    jobs: int
    ranks: int
    channel_ends: int


@dataclass(frozen=True, slots=True)
class Status:
    node: str
    totals: Totals
    jobs: tuple[JobStatus, ...]
    listeners: tuple[ListenerStatus, ...]
    links: tuple[LinkStatus, ...]
    encrypt: bool
    can_encrypt: bool


@dataclass(frozen=True, slots=True)
class Diagnosis:
    job: str
    generation: str
    world_size: int
    culprits: tuple[Culprit, ...]
    cycle: tuple[int, ...]
    silent_nodes: tuple[str, ...]
    ranks: tuple[RankState, ...]
    fault: Error | None


class UserEvent(NamedTuple):
    """An Event of the API, less its time."""

    kind: str
    message: str
    job: str = ""
    generation: str = ""
    rank: int | None = None
    channel: str = ""
    cause: str = ""
    culprits: tuple[Culprit, ...] = ()
