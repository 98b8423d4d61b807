"""The interface that a transport implements in the daemon."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.records.values import ChannelKey, Path, Roster, Route


class Pair(NamedTuple):
    """The two ends of a new channel, as the daemon of its server end sees them."""

    key: ChannelKey
    roster: Roster
    route: Route
    """The paths that TCP connections would take."""
    requested: str | None
    """The transport that either rank asked for."""
    names_endpoints: bool
    is_local: bool
    has_data_path: bool
    """False if a rank has not attached, and so can take no descriptors."""
    can_share_memory: bool
    rank_transports: tuple[tuple[str, ...], tuple[str, ...]]
    """The transports whose paths the lower rank can prepare, and those that the higher can."""
    must_encrypt: bool = False


class Proposal(NamedTuple):
    is_usable: bool
    paths: tuple[Path, ...] = ()
    gaps: tuple[str, ...] = ()
    """Why there are not more paths, or none. Users see these in the channel's note."""
    remarks: tuple[str, ...] = ()
    """Anything else for the note of a channel that takes this transport."""


class Driver(ABC):
    name: str
    """What users pass as `transport`."""
    label: str
    """How a sentence spells the name."""
    priority: int
    """Drivers are asked from the lowest number up."""
    advice = ""
    """Where a user should look if the transport is not usable."""
    gap_note = "a path is left out"
    """Leads the note of a channel that has this transport, with gaps."""
    shares_memory = False
    """Whether the ranks get a memfd and a Unix socket, in place of TCP connections."""
    exchanges = ""
    """What each rank must prepare for each path, and describe to its peer, such as "queue pairs".

    If this is set, the channel gets one TCP connection besides the proposed paths. If it is empty,
    each proposed path is a TCP connection.
    """
    control_connections = 0
    """How many more TCP connections such a channel gets, for the ranks' drivers to talk over."""
    ranks_listen = False
    """Whether each rank opens a listener for its paths, on ports that its daemon plans."""
    heals = False
    """Whether a channel can go on over new connections, one for each of its paths."""
    encrypts = False
    """Whether the ranks can put TLS round all that it carries."""

    @abstractmethod
    def propose(self, pair: Pair) -> Proposal:
        """Whether this pair can use the transport, and over which paths."""

    def check_request(self, roster: Roster, rank: int, peer: int) -> None:  # noqa: B027
        """Raises Unavailable if a request for this transport should fail without waiting."""

    def localize(self, path: Path, listeners: Listeners) -> Path:
        """Adds what this node's rank needs to prepare the path, or raises Unavailable."""
        return path
