"""The messages between daemons. A daemon sends them to itself when both ranks are on its node.

A link keeps each job's messages in order, but loses those in flight when it breaks. There are no
acknowledgements or retries. Instead, when a link comes up, each side resends all its state, and
every message is safe to receive twice.
"""

from dataclasses import dataclass

from ranklink.errors import Error
from ranklinkd.core.records.activity import Culprit, RankState
from ranklinkd.core.records.timelines import Cursor, Reading
from ranklinkd.core.records.values import (
    ChannelKey,
    Decision,
    Endpoint,
    JobKey,
    Path,
    PathData,
    Placement,
    RdmaAddress,
    Region,
    Roster,
    Subnet,
)
from ranklinkd.core.records.votes import Candidate, Vote


@dataclass(frozen=True, slots=True)
class Ping:
    """Keeps a quiet link from being taken for dead."""


@dataclass(frozen=True, slots=True)
class Sync:
    """Asks to be told when all that was sent before it for the same job has been applied."""

    number: int


@dataclass(frozen=True, slots=True)
class Synced:
    number: int


@dataclass(frozen=True, slots=True)
class Enrol:
    """To the root: a rank on the sender's node wants to join."""

    ticket: str
    job: JobKey
    rank: int
    world_size: int
    table: str
    pid: int
    endpoints: tuple[Endpoint, ...]
    started: int
    subnets: tuple[Subnet, ...]
    placement: Placement
    rdma: tuple[RdmaAddress, ...] = ()
    replace: bool = False
    can_encrypt: bool = False
    encrypt: bool = False
    """Whether the rank or its daemon asks for it."""


@dataclass(frozen=True, slots=True)
class Withdraw:
    """To the root. A join that has timed out is answered, with the ranks that are absent."""

    ticket: str
    timed_out: bool


@dataclass(frozen=True, slots=True)
class Rejected:
    ticket: str
    error: Error


@dataclass(frozen=True, slots=True)
class Formed:
    """From the root or a relay, in answer to Missed, or to a node that lacks a decision."""

    roster: Roster
    owner: str
    branch: int = 0
    """Unless it is 0, the sender waits for a Relayed with this number."""
    relay_to: tuple[int, ...] = ()
    """The sites that the receiver must pass the roster on to."""


@dataclass(frozen=True, slots=True)
class Relayed:
    """The sender has the roster, and so have the sites of its branch, but for these."""

    generation: str
    branch: int
    unreached: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Missed:
    """Asks for the state that concerns one of the sender's ranks, which has just come back.

    With no rank, the sender does not know the generation at all, and needs its roster too.
    """

    generation: str
    rank: int | None


@dataclass(frozen=True, slots=True)
class Running:
    """Makes a node that has restarted, and forgotten this generation, answer Missed."""

    generation: str
    round: int = 0
    decision: str = ""
    """The round and id of the sender's last decision, here and in the messages of a round."""


@dataclass(frozen=True, slots=True)
class Inspect:
    """Asks about a generation's ranks or, of a root, about the job that a ticket is joining."""

    number: int
    generation: str
    ticket: str
    history: bool


@dataclass(frozen=True, slots=True)
class Inspected:
    number: int
    ranks: tuple[RankState, ...]


@dataclass(frozen=True, slots=True)
class Stuck:
    """To the job's reporter: a rank has waited for `seconds`, the sender's stall_after."""

    generation: str
    seconds: float


@dataclass(frozen=True, slots=True)
class Verdict:
    """With no culprits the job has not stalled, and nobody need ask again for `seconds`."""

    generation: str
    id: str = ""
    culprits: tuple[Culprit, ...] = ()
    watched: int = 0
    """A rank that has waited for `seconds`. The stall is over when it goes on."""
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Resumed:
    """Ends the stall of the Verdict with this id."""

    generation: str
    id: str


@dataclass(frozen=True, slots=True)
class ReadTimelines:
    """Asks for the counters of a node's ranks, and for the spans of those that have a cursor."""

    number: int
    generation: str
    cursors: tuple[Cursor, ...]


@dataclass(frozen=True, slots=True)
class TimelinesRead:
    number: int
    clock: float
    """The sender's, as it read the pages."""
    readings: tuple[Reading, ...]


@dataclass(frozen=True, slots=True)
class Gone:
    generation: str
    rank: int
    error: Error
    ticket: str = ""
    """The member's `replacement_ticket`."""
    round: int = 0


@dataclass(frozen=True, slots=True)
class Poll:
    """Asks for a Ballot or, of a node that is a round ahead, for its decision."""

    generation: str
    round: int
    decision: str
    departures: tuple[Gone, ...] = ()


@dataclass(frozen=True, slots=True)
class Ballot:
    """To the coordinator: the votes of the sender's ranks so far. It replaces the last one."""

    generation: str
    round: int
    decision: str
    departures: tuple[Gone, ...]
    votes: tuple[Vote, ...]


@dataclass(frozen=True, slots=True)
class Awaited:
    """From the coordinator, for an overdue vote: the ranks that hold it up."""

    generation: str
    voter: int
    ranks: tuple[int, ...]
    need_replacements: bool


@dataclass(frozen=True, slots=True)
class Decided:
    generation: str
    decision: Decision


@dataclass(frozen=True, slots=True)
class Seek:
    """From the coordinator: asks which replacements have enrolled for a job."""

    generation: str
    job: JobKey
    world_size: int


@dataclass(frozen=True, slots=True)
class Found:
    generation: str
    candidates: tuple[Candidate, ...]


@dataclass(frozen=True, slots=True)
class AboutChannel:
    """From the end of `key` that belongs to `rank`."""

    key: ChannelKey
    rank: int


@dataclass(frozen=True, slots=True)
class Want(AboutChannel):
    """Asks for a channel, from a client end. A server end sends it only for a default channel."""

    want_id: str
    """Tells a new request from a repeat of the last."""
    transport: str | None
    attached: bool
    regions: tuple[Region, ...]
    names_endpoints: bool
    transports: tuple[str, ...] = ()
    """The transports whose paths the rank can prepare."""
    heals: bool = False
    """Whether the rank can take a channel that heals."""
    can_encrypt: bool = False
    encrypt: bool = False
    """Whether the job or the sender requires it."""


@dataclass(frozen=True, slots=True)
class Unwant(AboutChannel):
    """Takes back a Want. With an error, it also fails the other end if that is waiting."""

    error: Error | None


@dataclass(frozen=True, slots=True)
class Propose(AboutChannel):
    """From a server end, ahead of its Offer, if both ranks must prepare the transport's paths."""

    want_id: str
    id: str
    paths: tuple[Path, ...]
    """As the server sees them."""
    transport: str


@dataclass(frozen=True, slots=True)
class Answer(AboutChannel):
    """From the client end: what its rank has prepared for each proposed path."""

    id: str
    path_data: tuple[PathData, ...]


@dataclass(frozen=True, slots=True)
class Offer(AboutChannel):
    """From the server end, once both have asked. With no ticket there is no data path."""

    want_id: str
    id: str
    transport: str
    ticket: bytes
    paths: tuple[Path, ...]
    """As the server sees them."""
    path_data: tuple[PathData, ...] = ()
    """The server rank's, for each proposed path that is kept."""
    note: str = ""
    """Why the channel is slower than the nodes' hardware allows."""
    heals: bool = False
    key_digest: bytes = b""
    """For an encrypted channel, a hash of the key that each daemon derives."""


@dataclass(frozen=True, slots=True)
class Hold(AboutChannel):
    """This end has the channel. From the server, it means that the channel is ready."""

    id: str
    version: int
    regions: tuple[Region, ...]


@dataclass(frozen=True, slots=True)
class Publish(AboutChannel):
    id: str
    version: int
    add: tuple[Region, ...]
    remove: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Drop(AboutChannel):
    """This end does not have the channel.

    If the other end is not ready yet, it goes back to waiting, or fails with `error` if that is
    set.
    """

    id: str
    error: Error | None


@dataclass(frozen=True, slots=True)
class Reask(AboutChannel):
    """From a client end, whose rank asks for the connection with this number."""

    id: str
    number: int


@dataclass(frozen=True, slots=True)
class Reoffer(AboutChannel):
    """From a server end. Each path of the new connection shows a ticket derived from this one."""

    id: str
    number: int
    ticket: bytes


@dataclass(frozen=True, slots=True)
class Redialled(AboutChannel):
    """The answer to a Reoffer."""

    id: str
    ticket: bytes
    paths: tuple[int, ...]
    """The indexes of those that are connected, if any."""


HealingMessage = Reask | Reoffer | Redialled
JoinMessage = Enrol | Withdraw | Rejected | Formed | Relayed
ChannelMessage = Want | Unwant | Propose | Answer | Offer | Hold | Publish | Drop | HealingMessage
TimelineMessage = ReadTimelines | TimelinesRead
JobMessage = (
    Running | Missed | Gone | Stuck | Verdict | Resumed | Inspect | Inspected | TimelineMessage
)
RoundMessage = Poll | Ballot | Awaited | Decided | Seek | Found
Message = Ping | Sync | Synced | JoinMessage | JobMessage | RoundMessage | ChannelMessage


def queue_of(message: Message) -> str:
    """Messages in one queue stay in order. Each generation has a queue, named by its id."""
    match message:
        case AboutChannel():
            return message.key.generation
        case Running() | Missed() | Gone() | Inspect() | Relayed():
            return message.generation
        case Poll() | Ballot() | Awaited() | Decided() | Seek() | Found():
            return message.generation
        case Stuck() | Verdict() | Resumed():
            return message.generation
        case Formed():
            return message.roster.generation
        case ReadTimelines() | TimelinesRead():
            # Their round trip compares two clocks, so they must not wait behind the job.
            return "timelines"
        case Inspected():
            # It can be large, and it must not wait behind the job that it describes.
            return "inspected"
        case _:
            return ""
