"""What a node asks its edges to do, in order."""

from dataclasses import dataclass
from typing import Literal

from ranklink.errors import Error
from ranklinkd.core.messages import Message
from ranklinkd.core.reports import ChannelReport
from ranklinkd.core.values import Address, Region, Target, Transport


@dataclass(frozen=True, slots=True)
class Reply:
    call: int
    outcome: object
    """The command's result, or an Error."""


@dataclass(frozen=True, slots=True)
class ChannelReady:
    channel: ChannelReport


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


Notice = ChannelReady | ChannelClosed | MemoryChanged | RankGone


@dataclass(frozen=True, slots=True)
class Tell:
    """Pushes a notice to an attached rank. The edge closes its copy of the descriptors."""

    session: int
    notice: Notice
    descriptors: object = None


@dataclass(frozen=True, slots=True)
class Release:
    """Closes descriptors that no channel wants."""

    descriptors: object


@dataclass(frozen=True, slots=True)
class Wire:
    """Makes a channel's descriptors: WiringFailed, or Wired here and TicketShown at the server."""

    channel_id: str
    transport: Transport
    client: Address
    server: Address
    ticket: bytes


@dataclass(frozen=True, slots=True)
class Dial:
    """Answered by LinkUp or DialFailed."""

    target: Target


@dataclass(frozen=True, slots=True)
class Send:
    connection: int
    message: Message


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


Effect = Reply | Tell | Release | Wire | Dial | Send | HangUp | OpenListener | CloseListener | Log
