"""Events: everything that goes into the core. A command is the event of one gRPC call."""

from dataclasses import dataclass, field

from ranklink.errors import Error
from ranklinkd.core.limits import Limits
from ranklinkd.core.records.activity import Activity, Observation, Progress, Wait
from ranklinkd.core.records.messages import Message
from ranklinkd.core.records.timelines import Reading
from ranklinkd.core.records.values import (
    Address,
    AddressFilter,
    Caller,
    ChannelSpec,
    Endpoint,
    HostAddress,
    Nic,
    Path,
    PathData,
    Placement,
    RdmaOptions,
    Region,
    Roster,
    Target,
    Viewer,
)
from ranklinkd.core.records.votes import Proposal


@dataclass(frozen=True, slots=True)
class Join:
    caller: Caller | None
    job: str
    secret: str
    rank: int
    world_size: int
    table: str
    """The rank table's digest, or empty."""
    root: tuple[Address, ...]
    """Empty if this node is the root."""
    interfaces: tuple[HostAddress, ...]
    """The machine's addresses now, which a wildcard listener stands for."""
    lease_ttl: float
    timeout: float
    request_id: str = ""
    placement: Placement = field(default_factory=Placement)
    """The rank's addresses as the rank table gives them."""
    replace: bool = False
    address_filter: AddressFilter = field(default_factory=AddressFilter)
    rdma: RdmaOptions | None = None
    encrypt: bool = False


@dataclass(frozen=True, slots=True)
class HeldChannel:
    """A ready channel, as its rank remembers it. `spec.memory` is what the rank publishes."""

    id: str
    spec: ChannelSpec
    transport: str
    local: Endpoint
    remote: Endpoint
    local_version: int
    remote_regions: tuple[Region, ...]
    data_path: bool
    note: str
    paths: tuple[Path, ...] = ()
    heals: bool = False
    encrypted: bool = False


@dataclass(frozen=True, slots=True)
class Restore:
    caller: Caller | None
    lease: str
    roster: Roster
    rank: int
    secret: str
    channels: tuple[HeldChannel, ...]
    departures: tuple[tuple[int, Error], ...]
    lease_ttl: float
    roster_bytes: int = 0
    """The memory that the roster takes."""


@dataclass(frozen=True, slots=True)
class Diagnose:
    viewer: Viewer
    lease: str
    job: str
    wait: Wait | None
    history: bool
    timeout: float


@dataclass(frozen=True, slots=True)
class SampleJob:
    """Answered by a Trace, or else by the Measurement that is made from it."""

    viewer: Viewer
    job: str
    seconds: float
    is_trace: bool


@dataclass(frozen=True, slots=True)
class CastVote:
    lease: str
    round: int
    decision: str
    proposal: Proposal
    timeout: float
    flag: bool = True
    exclude: tuple[int, ...] = ()
    absent: tuple[int, ...] = ()
    broken: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Renew:
    lease: str


@dataclass(frozen=True, slots=True)
class Leave:
    lease: str
    error: Error | None = None


@dataclass(frozen=True, slots=True)
class Listen:
    lease: str
    endpoint: Endpoint
    release: bool


@dataclass(frozen=True, slots=True)
class CreateChannels:
    lease: str
    specs: tuple[ChannelSpec, ...]
    timeout: float
    brief: bool = False


@dataclass(frozen=True, slots=True)
class DestroyChannels:
    lease: str
    ids: tuple[str, ...]
    timeout: float


@dataclass(frozen=True, slots=True)
class MemoryUpdate:
    channel_id: str
    add: tuple[Region, ...] = ()
    remove: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class UpdateMemory:
    lease: str
    updates: tuple[MemoryUpdate, ...]
    timeout: float


@dataclass(frozen=True, slots=True)
class CloseEndpointPair:
    lease: str
    peer: int
    local: Endpoint | None
    remote: Endpoint | None
    timeout: float


Command = (
    Join
    | Restore
    | Diagnose
    | SampleJob
    | CastVote
    | Renew
    | Leave
    | Listen
    | CreateChannels
    | DestroyChannels
    | UpdateMemory
    | CloseEndpointPair
)


@dataclass(frozen=True, slots=True)
class Called:
    """Gets exactly one Reply, unless it is cancelled first."""

    call: int
    command: Command


@dataclass(frozen=True, slots=True)
class Cancelled:
    call: int


@dataclass(frozen=True, slots=True)
class LeaseAttached:
    """A rank that joined over gRPC alone has attached."""

    lease: str
    caller: Caller


@dataclass(frozen=True, slots=True)
class Detached:
    """An attached process has ended, or has closed its socket."""

    session: int
    activity: Activity | None = None
    reason: str = "has died"
    goodbye: Error | None = None
    """The error that the rank was leaving with, if it had begun to leave."""


@dataclass(frozen=True, slots=True)
class ProcessEnded:
    generation: str
    rank: int
    goodbye: Error | None = None
    """Set if the rank left while the daemon was down. Its process may then still run."""


@dataclass(frozen=True, slots=True)
class PeerDied:
    """An attached rank has seen the process of another end."""

    session: int
    rank: int
    ticket: str


@dataclass(frozen=True, slots=True)
class RanksObserved:
    number: int
    observations: dict[int, Observation]


@dataclass(frozen=True, slots=True)
class ProgressChecked:
    generation: str
    ranks: dict[int, Progress]


@dataclass(frozen=True, slots=True)
class PagesRead:
    number: int
    clock: float
    readings: tuple[Reading, ...]


@dataclass(frozen=True, slots=True)
class HostAnswered:
    """A node's host has answered, even if only to refuse."""

    number: int
    node: str


@dataclass(frozen=True, slots=True)
class PathNoted:
    session: int
    channel_id: str
    note: str
    lost_paths: int = 0
    """Bit N is set if path N has been lost."""


@dataclass(frozen=True, slots=True)
class PathsPrepared:
    session: int
    channel_id: str
    path_data: tuple[PathData, ...]


@dataclass(frozen=True, slots=True)
class ChannelCut:
    session: int
    channel_id: str
    reason: str


@dataclass(frozen=True, slots=True)
class Reconnect:
    session: int
    channel_id: str
    number: int


@dataclass(frozen=True, slots=True)
class NicsChanged:
    nics: tuple[Nic, ...]


@dataclass(frozen=True, slots=True)
class LinkUp:
    """A connection has passed the handshake. `target` is None if the other node dialled."""

    connection: int
    node: str
    boot: str
    local_host: str
    target: Target | None
    secret: bytes = field(default=b"", repr=False)
    """Only the link's two daemons know it. Empty unless both can encrypt."""
    encrypted: bool = False
    relays: bool = False
    """Whether the other node takes compressed rosters, and passes them on."""


@dataclass(frozen=True, slots=True)
class LinkDown:
    connection: int


@dataclass(frozen=True, slots=True)
class DialFailed:
    """The cause is daemon_down if the host answered, and link_down if nothing did."""

    target: Target
    error: Error


@dataclass(frozen=True, slots=True)
class Received:
    connection: int
    messages: tuple[Message, ...]


@dataclass(frozen=True, slots=True)
class Congested:
    """Whether so many of a job's messages wait to cross a link that its work must pause."""

    connection: int
    generation: str
    is_congested: bool


@dataclass(frozen=True, slots=True)
class ListenerOpened:
    address: Address
    error: Error | None


@dataclass(frozen=True, slots=True)
class Connected:
    """The client end's descriptors are ready. The core passes them on unseen, or releases them."""

    channel_id: str
    descriptors: object
    rails: tuple[int, ...] = ()
    """The indexes of the paths that are connected besides the primary one."""


@dataclass(frozen=True, slots=True)
class ConnectFailed:
    """A Timeout means that the server was out of reach, which is worth another try."""

    channel_id: str
    error: Error


@dataclass(frozen=True, slots=True)
class Redialled:
    channel_id: str
    ticket: bytes
    paths: tuple[int, ...]
    """The indexes of those that are connected, if any."""
    descriptors: object


@dataclass(frozen=True, slots=True)
class TicketShown:
    """The server end's descriptors are ready."""

    ticket: bytes
    descriptors: object


@dataclass(frozen=True, slots=True)
class LimitsChanged:
    limits: Limits


@dataclass(frozen=True, slots=True)
class Tick:
    """The deadline that the node asked for has come."""


Event = (
    Called
    | Cancelled
    | LeaseAttached
    | Detached
    | ProcessEnded
    | PeerDied
    | RanksObserved
    | PagesRead
    | HostAnswered
    | ProgressChecked
    | PathNoted
    | PathsPrepared
    | ChannelCut
    | Reconnect
    | NicsChanged
    | LinkUp
    | LinkDown
    | DialFailed
    | Received
    | Congested
    | ListenerOpened
    | Connected
    | ConnectFailed
    | Redialled
    | TicketShown
    | LimitsChanged
    | Tick
)
