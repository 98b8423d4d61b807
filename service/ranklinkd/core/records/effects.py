"""Effects: what the core asks the edges to do, in order."""

from dataclasses import dataclass, field
from typing import Literal

from ranklink.errors import Error
from ranklinkd.core.records.messages import Message
from ranklinkd.core.records.reports import ChannelReport, UserEvent
from ranklinkd.core.records.timelines import Cursor
from ranklinkd.core.records.values import Address, Member, Path, PathData, Region, Target


@dataclass(frozen=True, slots=True)
class Reply:
    call: int
    outcome: object
    """The command's result, or an Error."""


@dataclass(frozen=True, slots=True)
class ChannelReady:
    channel: ChannelReport
    path_data: tuple[PathData, ...] = ()
    """The peer's, for each path that the ranks have prepared."""
    key: bytes = field(default=b"", repr=False)


@dataclass(frozen=True, slots=True)
class PreparePaths:
    """Asks a rank to make its transport's resources for each path. Answered by PathsPrepared."""

    channel_id: str
    paths: tuple[Path, ...]
    transport: str
    peer_node: str = ""


@dataclass(frozen=True, slots=True)
class FreePaths:
    channel_id: str


@dataclass(frozen=True, slots=True)
class ChannelClosed:
    channel_id: str
    fault: Error


@dataclass(frozen=True, slots=True)
class MemoryChanged:
    channel_id: str
    remove: tuple[str, ...]
    add: tuple[Region, ...]


@dataclass(frozen=True, slots=True)
class RankGone:
    rank: int
    fault: Error
    ticket: str = ""


@dataclass(frozen=True, slots=True)
class Reconnected:
    channel_id: str
    number: int
    paths: tuple[int, ...]


Notice = (
    ChannelReady | Reconnected | PreparePaths | FreePaths | ChannelClosed | MemoryChanged | RankGone
)


@dataclass(frozen=True, slots=True)
class SendNotice:
    """Pushes a notice to an attached rank. The edge closes its copy of the descriptors."""

    session: int
    notice: Notice
    descriptors: tuple[object, ...] = ()
    """The primary connection's, then each rail's."""


@dataclass(frozen=True, slots=True)
class Release:
    """Closes descriptors that no channel wants."""

    descriptors: object


@dataclass(frozen=True, slots=True)
class Rail:
    """A path that a channel can do without. It is left out unless it leads to `node`."""

    index: int
    client: Address
    server: Address
    node: str


@dataclass(frozen=True, slots=True)
class ShareMemory:
    """Makes both ends' descriptors. Answered by Connected and TicketShown, or by ConnectFailed."""

    channel_id: str
    ticket: bytes


@dataclass(frozen=True, slots=True)
class Connect:
    """Dials a channel. Answered by Connected, and TicketShown at the server, or ConnectFailed."""

    channel_id: str
    client: Address
    server: Address
    ticket: bytes
    rails: tuple[Rail, ...] = ()


@dataclass(frozen=True, slots=True)
class Redial:
    """Dials a ready channel again. Answered by Redialled, after TicketShown at the server."""

    channel_id: str
    ticket: bytes
    rails: tuple[Rail, ...]


@dataclass(frozen=True, slots=True)
class Dial:
    """Answered by LinkUp or DialFailed. `timeout` covers connecting to all the addresses."""

    target: Target
    timeout: float


@dataclass(frozen=True, slots=True)
class ProbeHost:
    """Opens a bare connection to a node. Answered by HostAnswered if its host is up."""

    number: int
    target: Target
    timeout: float


@dataclass(frozen=True, slots=True)
class WatchProcess:
    """Watches a rank that has not come back since a restart. Answered by ProcessEnded."""

    generation: str
    rank: int
    member: Member


@dataclass(frozen=True, slots=True)
class UnwatchProcess:
    generation: str
    rank: int


@dataclass(frozen=True, slots=True)
class ObserveRanks:
    """Reads ranks' states and pages.

    `ranks` has each pid and session. Answered by RanksObserved.
    """

    number: int
    ranks: dict[int, tuple[int, int | None]]


@dataclass(frozen=True, slots=True)
class CheckProgress:
    """Takes a quick look at the pages of these sessions, by rank. Answered by ProgressChecked."""

    generation: str
    sessions: dict[int, int]


@dataclass(frozen=True, slots=True)
class ReadPages:
    """Reads ranks' timelines. Both maps are by rank. Answered by PagesRead."""

    number: int
    sessions: dict[int, int]
    cursors: dict[int, Cursor]


@dataclass(frozen=True, slots=True)
class Announce:
    """An event for `ranklink events`. With no uids and no job, it is about the node."""

    event: UserEvent
    uids: frozenset[int]


@dataclass(frozen=True, slots=True)
class SendMessage:
    connection: int
    message: Message
    queue: str


@dataclass(frozen=True, slots=True)
class HangUp:
    connection: int


@dataclass(frozen=True, slots=True)
class OpenListener:
    """Answered by ListenerOpened."""

    address: Address


@dataclass(frozen=True, slots=True)
class CloseListener:
    address: Address


@dataclass(frozen=True, slots=True)
class Log:
    level: Literal["debug", "info", "warning"]
    event: str
    fields: dict[str, object]


Effect = (
    Reply
    | SendNotice
    | Release
    | ShareMemory
    | Connect
    | Redial
    | Dial
    | ProbeHost
    | WatchProcess
    | UnwatchProcess
    | ObserveRanks
    | CheckProgress
    | ReadPages
    | Announce
    | SendMessage
    | HangUp
    | OpenListener
    | CloseListener
    | Log
)
