"""The node's tables. Each level owns the next, so ending a lease frees all that it held:

Generation > Lease > EndpointPair > End
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from ranklink.errors import Cause, Error, PeerLost
from ranklinkd.core.context import Timer
from ranklinkd.core.records.activity import Activity, Wait
from ranklinkd.core.records.effects import Announce
from ranklinkd.core.records.messages import Gone, Verdict, Want
from ranklinkd.core.records.reports import ChannelBrief, ChannelReport, UserEvent
from ranklinkd.core.records.values import (
    Address,
    Caller,
    ChannelKey,
    Decision,
    Endpoint,
    Engine,
    JobKey,
    Labels,
    Path,
    Roster,
    Route,
    Target,
    user_of,
)
from ranklinkd.core.routing.routes import Routes
from ranklinkd.core.state.regions import Published
from ranklinkd.core.state.roster_index import index
from ranklinkd.core.state.rounds import Round
from ranklinkd.core.transports.exchange import Exchange
from ranklinkd.core.work import finish


class State(StrEnum):
    WAITING = "waiting"
    CONNECTING = "connecting"
    READY = "ready"
    CLOSED = "closed"


class Waiter(Protocol):
    """A call that has asked for an end, and has not been answered."""

    def on_ready(self, end: End) -> None: ...

    def on_failed(self, end: End, error: Error) -> None: ...


@dataclass(slots=True)
class Reconnection:
    """One try at a channel's next connection."""

    number: int
    ticket: bytes
    arrived: dict[int, object] = field(default_factory=dict)
    """At the server end, the descriptors by path index."""
    paths: tuple[int, ...] | None = None
    """At the client end, once it has dialled: the indexes of those that got through."""


@dataclass(eq=False, slots=True)
class End:
    """One rank's end of a channel, from the rank's request until it closes."""

    lease: Lease
    key: ChannelKey
    requested_transport: str | None
    route: Route
    state: State = State.WAITING
    requested_at: float = 0.0
    names_endpoints: bool = False
    """Whether the rank chose an endpoint itself."""
    waiters: dict[Waiter, None] = field(default_factory=dict)
    is_claimed: bool = False
    """Whether a call has returned the channel. After that, no failed call may undo it."""
    local: Published = field(default_factory=Published)
    remote: Published = field(default_factory=Published)

    # Set by pairing/ends.py.
    want_id: str = ""
    """Of the client's Want, which the server's Propose and Offer answer."""
    is_announced: bool = False
    """Whether it may pair: its listener is open, and it is not pausing before another try."""
    id: str = ""
    transport: str | None = None
    transport_note: str = ""
    exchange: Exchange | None = None
    data_path: bool = False
    """Whether the ranks get descriptors, which needs both to have attached."""
    paths: tuple[Path, ...] = ()
    """The offered paths, less any rails that have failed to connect."""
    note: str = ""
    """Why the channel is slower than the nodes' hardware allows."""
    is_confirmed: bool = False
    """Whether a client end has heard that the server is ready."""
    connect_error: Error | None = None
    """Why the last try to reach the server failed."""
    ranks_heal: bool = False
    """At a server end, whether both ranks can take a channel that heals."""
    heals: bool = False

    # Set by pairing/encryption.py.
    is_encrypted: bool = False
    secret: bytes = field(default=b"", repr=False)
    """Its key, until the rank is given that."""

    # Set by pairing/connections.py.
    ticket: bytes = b""
    rails: tuple[int, ...] = ()
    """The indexes of the paths that are TCP connections, besides the primary one."""
    rail_descriptors: dict[int, object] = field(default_factory=dict)
    """By path index, while a server end waits for the primary connection."""
    descriptors: tuple[object, ...] = ()
    """From when the end is connected until its rank is given them."""

    # Set by pairing/healing.py.
    connection: int = 0
    """The number of the last connection that this daemon has given the rank."""
    wanted_connection: int = 0
    reconnection: Reconnection | None = None

    @property
    def peer(self) -> int:
        return self.key.other(self.lease.rank)

    @property
    def is_server(self) -> bool:
        return self.lease.rank == self.key.lower

    @property
    def open_exchange(self) -> Exchange | None:
        return self.exchange if self.exchange and not self.exchange.is_finished else None

    @property
    def endpoints(self) -> tuple[Endpoint, Endpoint]:
        return self.key.endpoints(self.lease.rank)

    @property
    def listening(self) -> list[Address]:
        """The addresses whose listeners it holds, the primary one first."""
        paths = self.route.paths if self.is_server else self.route.paths[:1]
        return [path.local.socket_address for path in paths]

    def wait(self, now: float) -> Wait:
        """What the rank waits for, with all that its peer's request must match."""
        key = self.key
        detail = f"tag {key.tag!r}, engine {key.engine}, reuse_index {key.reuse_index}"
        if self.names_endpoints:
            detail += f", endpoints {key.server.socket_address} and {key.client.socket_address}"
        waited = now - self.requested_at
        return Wait("create_channel", (self.peer,), detail, seconds=waited, stalled=waited)

    def brief(self) -> ChannelBrief:
        return ChannelBrief(self.id, self.transport or "")

    def report(self) -> ChannelReport:
        key, rank = self.key, self.lease.rank
        mine, theirs = key.endpoints(rank)
        return ChannelReport(
            id=self.id,
            name=key.name,
            job=self.lease.generation.roster.job,
            generation=key.generation,
            rank=rank,
            peer=self.peer,
            role=key.role(rank),
            engine=key.engine,
            tag=key.tag,
            reuse_index=key.reuse_index,
            automatic=key.automatic,
            transport=self.transport or "",
            state=self.state,
            local=mine,
            remote=theirs,
            local_regions=self.local.snapshot(),
            local_version=self.local.version,
            remote_regions=self.remote.snapshot(),
            remote_version=self.remote.version,
            data_path=self.data_path,
            note=self.note,
            paths=self.paths,
            heals=self.heals,
            encrypted=self.is_encrypted,
        )


@dataclass(slots=True)
class EndpointPair:
    """A local and a remote endpoint. It exists while it has channels."""

    local: Endpoint
    remote: Endpoint
    channels: dict[Engine, dict[ChannelKey, End]] = field(default_factory=dict)

    def ends(self) -> list[End]:
        return [end for ends in self.channels.values() for end in ends.values()]


@dataclass(eq=False, slots=True)
class Lease:
    """One rank's membership of a generation, and all that the rank holds."""

    id: str
    generation: Generation
    rank: int
    caller: Caller | None
    ttl: float
    expiry: Timer | None = None
    pairs: dict[int, dict[tuple[Endpoint, Endpoint], EndpointPair]] = field(default_factory=dict)
    """By peer, then by local and remote endpoint."""
    by_key: dict[ChannelKey, End] = field(default_factory=dict)
    ready: dict[str, End] = field(default_factory=dict)
    """By channel id."""
    wants: dict[ChannelKey, Want] = field(default_factory=dict)
    """The channels that peers have asked for, and this rank has not yet."""
    cut_errors: dict[str, Error] = field(default_factory=dict)
    """By channel id, the errors to send to the peers of the last channels that the network cut."""
    routes: dict[tuple[int, Engine], Route] = field(default_factory=dict)
    listening: set[Address] = field(default_factory=set)
    timed_out_create: tuple[Wait, float] | None = None
    """What the rank's last create waited for, and when it timed out, if it did."""
    last_ready_at: float = -math.inf
    """When a channel last became ready."""
    region_count: int = 0
    reserved: tuple[int, int] = (0, 0)
    """How many channels and regions it will hold after the command that is under way."""
    ticket: str = field(init=False)
    """The lease has been replaced if the roster has another for its rank."""

    def __post_init__(self) -> None:
        self.ticket = self.generation.roster.members[self.rank].ticket

    @property
    def channel_count(self) -> int:
        return len(self.by_key)

    @property
    def user(self) -> int | None:
        return user_of(self.caller)

    @property
    def transports(self) -> tuple[str, ...]:
        """Those whose paths the rank can prepare."""
        return self.caller.transports if self.caller else ()

    @property
    def heals(self) -> bool:
        return bool(self.caller and self.caller.heals)

    def route_to(self, peer: int, engine: Engine) -> Route:
        """Raises Unavailable if the two have no link."""
        if (peer, engine) not in self.routes:
            self.routes[peer, engine] = self.generation.routes.between(self.rank, peer, engine)
        return self.routes[peer, engine]

    def find(self, key: ChannelKey) -> End | None:
        return self.by_key.get(key)

    def add(self, end: End) -> None:
        pairs = self.pairs.setdefault(end.peer, {})
        if (endpoints := end.endpoints) not in pairs:
            pairs[endpoints] = EndpointPair(*endpoints)
        pairs[endpoints].channels.setdefault(end.key.engine, {})[end.key] = end
        self.by_key[end.key] = end
        self.region_count += len(end.local.regions)

    def remove(self, end: End) -> None:
        self.ready.pop(end.id, None)
        del self.by_key[end.key]
        self.region_count -= len(end.local.regions)
        pairs = self.pairs[end.peer]
        channels = pairs[end.endpoints].channels
        del channels[end.key.engine][end.key]
        if not channels[end.key.engine]:
            del channels[end.key.engine]
        if not channels:
            del pairs[end.endpoints]
        if not pairs:
            del self.pairs[end.peer]

    def ends_to(self, peer: int) -> list[End]:
        return [end for pair in self.pairs.get(peer, {}).values() for end in pair.ends()]

    def ends(self) -> list[End]:
        return list(self.by_key.values())


@dataclass(slots=True)
class Returning:
    """A rank of this node that has not come back since the daemon restarted."""

    is_awaited: bool = False
    expiry: Timer | None = None
    missed: set[str] = field(default_factory=set)
    """The nodes whose messages for the rank had to be dropped."""


@dataclass(frozen=True, slots=True)
class Stall:
    verdict: Verdict
    reporter: str
    since: float
    """When this node heard of it."""


@dataclass(eq=False, slots=True)
class Generation:
    """One run of a job."""

    roster: Roster
    owner: str
    leases: dict[int, Lease] = field(default_factory=dict)
    """The ranks that are on this node and still there."""
    gone: dict[int, Error] = field(default_factory=dict)
    """The ranks that have gone, in the order heard, each with the error that its peers get."""
    unrelayed: list[int] = field(default_factory=list)
    """At the root, the ranks that have left and that it has yet to tell the other nodes of."""
    contacts: set[str] = field(default_factory=set)
    """The nodes to which this one keeps a link for this job."""
    returning: dict[int, Returning] = field(default_factory=dict)
    lost: set[str] = field(default_factory=set)
    """Nodes that were cut off. They stay out of the job even if they come back."""
    last_activity: dict[int, tuple[Activity, float]] = field(default_factory=dict)
    """What this node's failed ranks were last doing, and when that was read."""
    uids: frozenset[int] = frozenset()
    restored_bytes: Counter[int | None] = field(default_factory=Counter)
    """By user, the memory taken by the rosters that Restore calls have brought."""
    labels: Labels = ()
    stall: Stall | None = None
    last_stall: str = ""
    """The id of the last verdict that this node has announced."""
    last_resumed: str = ""
    """The id of the last verdict whose end it has announced."""
    logged_failure: Error | None = None
    """The failure for which this node last logged the job's diagnosis."""
    timer: Timer | None = None
    round: Round = field(default_factory=Round)
    absent: frozenset[int] = field(init=False)
    """The ranks that the job has decided to go on without. They are in `gone` too."""
    routes: Routes = field(init=False)
    targets: dict[str, Target] = field(init=False)
    ranks_by_node: dict[str, list[int]] = field(init=False)

    def __post_init__(self) -> None:
        self._index_members()
        self._index_decision()

    def set_roster(self, roster: Roster) -> None:
        before, self.roster = self.roster, roster
        if roster.members is not before.members:
            self._index_members()
            self.contacts.intersection_update(self.targets)
            self.lost.intersection_update(self.targets)
        self._index_decision()

    def _index_decision(self) -> None:
        self.absent = frozenset(self.decision.absent)
        for rank in sorted(self.absent.difference(self.gone)):
            self.gone[rank] = self.blame(PeerLost, Cause.LEFT, rank, "is no longer in the job")

    def _index_members(self) -> None:
        self.routes = Routes(self.roster)
        self.targets, self.ranks_by_node = finish(index(self.roster))

    @property
    def id(self) -> str:
        return self.roster.generation

    @property
    def size(self) -> int:
        return len(self.roster.members)

    @property
    def job(self) -> JobKey:
        return JobKey(self.roster.job, self.owner)

    @property
    def decision(self) -> Decision:
        return self.roster.decision

    @property
    def stamp(self) -> tuple[str, int, str]:
        """The first fields of a message that holds only between two decisions."""
        return self.id, self.decision.round, self.decision.id

    @property
    def root(self) -> str:
        """The node that relays departures."""
        return self.decision.root or self.roster.root

    @property
    def coordinator(self) -> str:
        """The node of the lowest living rank, which decides the round. Empty if there is none."""
        return next((self.node_of(r) for r in range(self.size) if r not in self.gone), "")

    @property
    def reporter(self) -> str:
        """The node that diagnoses the job when it stalls or fails."""
        return self.coordinator if self.root in self.lost else self.root

    def has_failed(self, rank: int) -> bool:
        """Whether a rank that is gone went with an error, its own or another's."""
        error = self.gone[rank]
        return error.cause not in (Cause.LEFT, Cause.EXCLUDED) or error.ranks not in ([], [rank])

    def failures(self) -> Iterator[Error]:
        """Those that the job has not gone on from, in the order heard."""
        return (e for r, e in self.gone.items() if r not in self.absent and self.has_failed(r))

    def departed(self) -> list[int]:
        """The ranks that have gone, and that the job has not yet decided to go on without."""
        return [rank for rank in self.gone if rank not in self.absent]

    def departures(self) -> tuple[Gone, ...]:
        return tuple(map(self.departure, self.departed()))

    def departure(self, rank: int) -> Gone:
        ticket = self.roster.members[rank].replacement_ticket
        return Gone(self.id, rank, self.gone[rank], ticket, self.decision.round)

    def node_of(self, rank: int) -> str:
        return self.roster.site_of(rank).node

    def target_of(self, rank: int) -> Target:
        return self.targets[self.node_of(rank)]

    def living(self, node: str) -> Iterator[int]:
        return (rank for rank in self.ranks_by_node.get(node, ()) if rank not in self.gone)

    def has_living(self, node: str) -> bool:
        return next(self.living(node), None) is not None

    def needs(self, node: str) -> bool:
        """Whether the job depends on a link to that node."""
        is_needed = node == self.root or self.has_living(node)
        return is_needed and node in self.contacts and node not in self.lost

    def needed(self) -> list[str]:
        return sorted(filter(self.needs, self.contacts))

    def departure_cause(self, rank: int) -> str:
        """Why a rank is gone.

        One that only passed on another's failure counts as having left, as does one that the job
        has put out or gone on without.
        """
        error = self.gone[rank]
        is_own = isinstance(error, PeerLost) and error.ranks[:1] == [rank]
        is_failure = is_own and error.cause != Cause.EXCLUDED and rank not in self.absent
        return str(error.cause if is_failure else Cause.LEFT)

    def announcement(
        self, kind: str, rank: int, message: str, channel: str = "", cause: str = ""
    ) -> Announce:
        event = UserEvent(kind, message, self.roster.job, self.id, rank, channel, str(cause))
        return Announce(event, self.uids)

    def blame(self, kind: type[Error], cause: str, rank: int, problem: str) -> Error:
        """An error that names a rank, with its node and pid. `problem` may be "has died"."""
        return kind.about(rank, self.node_of(rank), self.roster.members[rank].pid, cause, problem)
