"""The life of a channel's end: waiting, connecting, ready, closed.

    client (higher rank)                server (lower rank)
    waiting     -- Want ------------->  waiting      either may have asked first
    connecting  <---------- Propose --  connecting   these two only if RDMA may be possible
                -- Answer ----------->
                <------------ Offer --
                == tickets =========>   ready        on the data connections themselves
    ready       <------------- Hold --

An end that is told of a channel which it does not have answers Drop, so the two always converge.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain

from ranklink.errors import Cause, Error, Mismatch, PeerLost, StaleHandle, Timeout, Unavailable
from ranklinkd.core.context import Context
from ranklinkd.core.limits import NOTE_CHARACTERS
from ranklinkd.core.network.links import Links
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.pairing import tickets
from ranklinkd.core.records.effects import (
    ChannelClosed,
    ChannelReady,
    FreeQueues,
    MakeQueues,
    MemoryChanged,
    Notice,
    Rail,
    Release,
    Tell,
    Wire,
)
from ranklinkd.core.records.events import PathNoted, QueuesMade, TicketShown, Wired, WiringFailed
from ranklinkd.core.records.messages import (
    Answer,
    ChannelMessage,
    Drop,
    Hold,
    Offer,
    Propose,
    Publish,
    Unwant,
    Want,
)
from ranklinkd.core.records.values import ChannelKey, Path, Region, Route, Transport
from ranklinkd.core.routing import rdma_ports
from ranklinkd.core.state.regions import Change, Published
from ranklinkd.core.state.tables import End, Lease, State
from ranklinkd.core.transports.negotiation import Deal, Terms
from ranklinkd.core.work import Steps, chunks

_REDIAL_PAUSE = 0.25
_MOST_CUT = 4096
# A published region is also copied at the peer's end, and sent to the peer.
_PUBLISH_COST = 3


class Pairing:
    def __init__(self, context: Context, links: Links, listeners: Listeners) -> None:
        self._context = context
        self._links = links
        self._listeners = listeners
        self._by_ticket: dict[bytes, tuple[End, int]] = {}
        """With the index of the path that each is for."""
        self._wiring: dict[str, End] = {}
        self._making: dict[tuple[Lease, str], End] = {}
        """The ends whose ranks have been asked for queue pairs, and have not answered."""

    def open(self, end: End) -> None:
        """Starts pairing an end that has been added to its lease."""
        generation = end.lease.generation
        self._keep_link(end)

        is_local = generation.node_of(end.peer) == self._context.node
        needs_port = not is_local or end.names_endpoints or end.wish is Transport.TCP

        def listening(error: Error | None) -> None:
            if error and needs_port:
                blame = f"cannot create channel {end.key.name!r}: {error}"
                self.fail(end, generation.blame(type(error), error.cause, end.lease.rank, blame))
            else:
                self._announce(end)

        primary, *rails = end.listening
        for address in rails:
            # If it cannot open, the client finds that out and leaves the rail out.
            self._listeners.hold(address, end, end.lease.user, lambda _: None)
        self._listeners.hold(primary, end, end.lease.user, listening)

    def reopen(self, end: End) -> None:
        """Takes on an end that was ready before the daemon restarted, and is in its lease."""
        if error := end.lease.generation.gone.get(end.peer):
            self._close(end, error, quietly=True)
        elif end.state is State.READY:
            # The channel is connected, so it does not depend on the listener.
            address = end.endpoints[0].socket_address
            self._listeners.hold(address, end, end.lease.user, lambda _: None)
            self._keep_link(end)
            self.restate(end)

    def _keep_link(self, end: End) -> None:
        generation = end.lease.generation
        generation.contacts.add(generation.node_of(end.peer))
        self._links.dial(generation.target_of(end.peer))

    def destroy(self, end: End, reason: Error | None = None) -> None:
        """Ends the channel, or takes back the request for it. The peer is not told the reason."""
        if end.state is not State.CLOSED:
            self._say_gone(end, None)
            self._close(end, reason or _destroyed(end, end.lease.rank))

    def fail(self, end: End, error: Error) -> None:
        """The same, but a peer that is waiting for the channel fails too."""
        self._say_gone(end, error)
        self._close(end, error)

    def publish(self, end: End, add: Sequence[Region], remove: Sequence[str] = ()) -> Steps[bool]:
        """Returns whether anything changed. A large change goes in parts, which share a version."""
        version, added, removed = end.local.version + 1, 0, 0
        kept = {region.name for region in add} if remove else set()
        parts: Iterable[tuple[Sequence[Region], Sequence[str]]] = chain(
            (((), [n for n in names if n not in kept]) for names in chunks(remove)),
            ((regions, ()) for regions in chunks(add)),
        )
        for part in parts:
            if end.state is not State.READY:
                break
            before = len(end.local.regions)
            if change := end.local.update(version, *part):
                end.lease.region_count += len(end.local.regions) - before
                self._say(end, Publish(*_sender(end), end.id, version, change.add, change.remove))
                added, removed = added + len(change.add), removed + len(change.remove)
            self._context.work.spend(_PUBLISH_COST * max(map(len, part)))
            yield
        if added or removed:
            self._report(end, "memory_updated", f"{added} regions added, {removed} removed")
        return bool(added or removed)

    def restate(self, end: End) -> None:
        """Tells the other end where this one stands."""
        self._context.work.spend(len(end.local.regions))
        if end.state is State.WAITING:
            if end.is_announced and (end.key.automatic or not end.is_server):
                attached = end.lease.caller is not None
                rest = end.local.snapshot(), end.names_endpoints, end.lease.drives_rdma
                self._say(end, Want(end.key, end.lease.rank, end.ask, end.wish, attached, *rest))
        elif deal := end.open_deal:
            if end.is_server:
                self._say(end, Propose(*_sender(end), end.ask, end.id, deal.paths))
            elif deal.mine is not None:
                self._say(end, Answer(*_sender(end), end.id, deal.mine))
        elif end.state is State.CONNECTING and end.is_server and end.transport:
            wiring = end.transport, end.ticket, end.paths, (end.deal and end.deal.mine) or ()
            self._say(end, Offer(end.key, end.lease.rank, end.ask, end.id, *wiring, end.shortfall))
        else:
            self._say(end, Hold(*_sender(end), end.id, end.local.version, end.local.snapshot()))

    def on_rank_gone(self, lease: Lease, rank: int, error: Error) -> Steps[None]:
        """Closes a lease's ends to a rank that has gone, or all of them if it is its own."""
        own = rank == lease.rank
        yield from self.forget_wants(lease, lambda peer: own or peer == rank)
        for end in lease.ends() if own else lease.ends_to(rank):
            # The root's news can overtake the peer's Hold, and what the peer sent must arrive.
            if not own and end.descriptors is not None:
                self._become_ready(end)
            self._close(end, error, quietly=True)
            yield

    def forget_wants(self, lease: Lease, is_from: Callable[[int], bool]) -> Steps[None]:
        """Forgets those that the lease has now from some peers, unless they are repeated."""
        return _forget(lease, list(lease.wants.values()), is_from)

    def on_message(self, lease: Lease, message: ChannelMessage) -> None:
        end = lease.find(message.key)
        match message:
            case Want():
                self._on_want(lease, end, message)
            case Unwant():
                lease.wants.pop(message.key, None)
                if message.error and end and end.state is State.WAITING:
                    self._say_gone(end, None)
                    self._close(end, message.error)
            case Offer() if end and end.id == message.id and end.open_deal:
                self._on_offer(end, message)
            case Offer() | Propose() if end and end.id == message.id:
                self.restate(end)
            case Propose() if end and end.state is State.WAITING and end.ask == message.ask:
                end.state, end.id, end.data_path = State.CONNECTING, message.id, True
                self._open_deal(end, tuple(path.reversed() for path in message.paths))
            case Answer() if end and end.id == message.id:
                if deal := end.open_deal:
                    deal.theirs = message.queues
                    self._settle(end, deal)
            case Offer() if end and end.state is State.WAITING and end.ask == message.ask:
                self._on_offer(end, message)
            case Hold() if end and end.id == message.id:
                self._on_hold(end, message)
            case Publish() if end and end.id == message.id:
                self._tell_change(
                    end, end.remote.follow(message.version, message.add, message.remove)
                )
            case Drop():
                if end and end.id == message.id:
                    self._on_drop(end, message.error)
            case _:
                drop = Drop(message.key, lease.rank, message.id, lease.cut.get(message.id))
                self._links.send(lease.generation.node_of(message.rank), drop)

    def on_queues_made(self, lease: Lease, event: QueuesMade) -> None:
        end = self._making.pop((lease, event.channel_id), None)
        if end and (deal := end.open_deal):
            deal.take(event.queues)
            if end.is_server:
                self._settle(end, deal)
            else:
                self.restate(end)

    def on_noted(self, end: End, event: PathNoted) -> None:
        before, end.note = end.paths, event.note
        end.paths = tuple(
            path._replace(is_lost=True) if path.nic and event.lost_paths >> index & 1 else path
            for index, path in enumerate(before)
        )
        if end.paths != before:
            self._report(end, "path_lost", end.note)

    def on_cut(self, end: End, reason: str) -> None:
        """Each end's error names the other. The peer's is kept, as the link may be down too."""
        lease = end.lease
        mine, theirs = (
            lease.generation.blame(PeerLost, Cause.LINK_DOWN, rank, f"cannot be reached: {why}")
            for rank, why in ((end.peer, reason), (lease.rank, f"as it sees it, {reason}"))
        )
        lease.cut[end.id] = theirs
        if len(lease.cut) > _MOST_CUT:
            del lease.cut[next(iter(lease.cut))]
        self._say_gone(end, theirs)
        self._close(end, mine)

    def on_wired(self, event: Wired) -> None:
        end = self._wiring.pop(event.channel_id, None)
        if end is None:
            self._context.emit(Release(event.descriptors))
            return
        end.descriptors = event.descriptors
        end.keep(event.rails)
        if end.is_confirmed:
            self._become_ready(end)

    def on_wiring_failed(self, event: WiringFailed) -> None:
        end = self._wiring.get(event.channel_id)
        if end is None:
            return
        if not isinstance(event.error, Timeout):
            self.fail(end, event.error)
            return
        end.trouble = event.error
        self._say_gone(end, None)
        self._rewind(end)
        self._context.after(_REDIAL_PAUSE, lambda: self._announce(end))

    def expects(self, ticket: bytes) -> bool:
        return tickets.split(ticket)[0] in self._by_ticket

    def on_ticket(self, event: TicketShown) -> None:
        ticket, rails = tickets.split(event.ticket)
        if ticket not in self._by_ticket:
            self._context.emit(Release(event.descriptors))
            return
        end, index = self._by_ticket.pop(ticket)
        if index:
            end.rails[index] = event.descriptors
            return
        end.descriptors = event.descriptors
        if not end.rails.keys() >= set(rails):
            self.fail(end, Unavailable(f"a rail of channel {end.key.name!r} never arrived"))
            return
        kept = tuple(map(end.rails.pop, rails))
        self._drop_rails(end)
        end.keep(rails)
        self._become_ready(end, kept)

    def _announce(self, end: End) -> None:
        if end.state is not State.WAITING:
            return
        end.is_announced = True
        if end.is_server and end.key in end.lease.wants:
            self._pair(end, end.lease.wants.pop(end.key))
        else:
            end.ask = self._context.new_id()
            self.restate(end)

    def _on_want(self, lease: Lease, end: End | None, want: Want) -> None:
        is_server = lease.rank == want.key.lower
        if is_server and end and end.state is not State.WAITING:
            if end.ask == want.ask:
                return
            # A new request means that the client no longer has this channel.
            self._on_drop(end, None)
            end = lease.find(want.key)
        if is_server:
            lease.wants[want.key] = want
            if end and end.is_announced:
                self._announce(end)
        if end is None and want.key.automatic:
            end = End(lease, want.key, None, _route_for(lease, want))
            lease.add(end)
            self.open(end)

    def _pair(self, end: End, want: Want) -> None:
        key, generation = end.key, end.lease.generation
        if end.wish and want.transport and end.wish != want.transport:
            message = (
                f"transport differs for channel {key.name!r}: rank {key.lower} asks for "
                f"{end.wish} and rank {key.higher} for {want.transport}"
            )
            self.fail(end, Mismatch(message, ranks=[key.lower, key.higher]))
            return
        is_local = generation.node_of(end.peer) == self._context.node
        wish = end.wish or want.transport
        has_data_path = want.attached and end.lease.caller is not None
        over = end.route.paths[: 1 if want.names_endpoints else None]
        has_ports = any(generation.roster.site_of(rank).rdma for rank in (key.lower, key.higher))
        rdma = rdma_ports.RdmaRoute()
        if wish is Transport.RDMA or (has_ports and has_data_path and not (wish or is_local)):
            rdma = _rdma_route(end, want, over)
        if wish is Transport.RDMA and not rdma.paths:
            self.fail(end, _lacks_rdma(end, rdma.gaps))
            return
        end.state, end.ask, end.id = State.CONNECTING, want.ask, self._context.new_id()
        end.remote.update(1, want.regions)
        self._context.work.spend(len(want.regions))
        end.data_path = has_data_path
        if rdma.paths:
            socket = (not want.names_endpoints and end.route.routed) or over[0]
            terms = Terms(wish is Transport.RDMA, socket._replace(weight=0), over, rdma.gaps)
            self._open_deal(end, rdma.paths, terms)
            self.restate(end)
        else:
            can_share = is_local and self._context.config.has_shm
            transport = wish or (Transport.SHM if can_share else Transport.TCP)
            self._offer(end, transport, over if transport is Transport.TCP else (), rdma.gaps)

    def _open_deal(self, end: End, paths: tuple[Path, ...], terms: Terms | None = None) -> None:
        end.transport, end.deal = Transport.RDMA, Deal(paths, self._listeners.rdma, terms)
        self._making[end.lease, end.id] = end
        self._tell(end, MakeQueues(end.id, end.deal.orders))

    def _settle(self, end: End, deal: Deal) -> None:
        if not (terms := deal.terms) or not (settled := deal.settle(end.lease.rank, end.peer)):
            return
        deal.is_settled, deal.mine, deal.theirs = True, settled.mine, settled.theirs
        gaps = settled.gaps + terms.gaps
        if settled.paths:
            self._offer(end, Transport.RDMA, (*settled.paths, terms.socket), gaps)
        elif terms.is_required:
            self.fail(end, _lacks_rdma(end, gaps))
        else:
            self._offer(end, Transport.TCP, terms.fallback, gaps)

    def _offer(
        self, end: End, transport: Transport, paths: tuple[Path, ...], gaps: tuple[str, ...]
    ) -> None:
        end.transport = transport
        if gaps:
            what = "an RDMA path is left out" if transport is Transport.RDMA else "TCP, not RDMA"
            end.shortfall = f"{what}: {'; '.join(gaps)}"[:NOTE_CHARACTERS]
        if end.data_path:
            end.ticket, end.paths = tickets.issue(self._context.random), paths
            self._by_ticket[end.ticket] = end, 0
            for index in range(1, len(paths) if transport is Transport.TCP else 0):
                self._by_ticket[tickets.for_rail(end.ticket, index)] = end, index
        self.restate(end)

    def _on_offer(self, end: End, offer: Offer) -> None:
        end.state, end.id, end.transport = State.CONNECTING, offer.id, offer.transport
        end.data_path, end.shortfall = bool(offer.ticket), offer.shortfall
        if end.deal:
            end.deal.is_settled, end.deal.theirs = True, offer.queues
        if not end.data_path:
            self.restate(end)
            return
        self._wiring[end.id] = end
        end.paths = tuple(map(end.deal.own if end.deal else Path.reversed, offer.paths))
        first, others = Path(end.key.client, end.key.server), end.paths[1:]
        if offer.transport is Transport.RDMA and end.paths:
            first, others = end.paths[-1], ()
        client, server = first.local.socket_address, first.remote.socket_address
        node = end.lease.generation.node_of(end.peer)
        if node == self._context.node:
            server = self._listeners.reachable_at(server)
        rails = tuple(
            Rail(index, path.local.socket_address, path.remote.socket_address, node)
            for index, path in enumerate(others, 1)
        )
        self._context.emit(Wire(end.id, offer.transport, client, server, offer.ticket, rails))

    def _on_hold(self, end: End, hold: Hold) -> None:
        self._tell_change(end, end.remote.replace(hold.version, hold.regions))
        end.is_confirmed = True
        if end.state is State.CONNECTING and (end.descriptors is not None or not end.data_path):
            self._become_ready(end)

    def _on_drop(self, end: End, error: Error | None) -> None:
        if error or end.state is State.READY:
            self._close(end, error or _destroyed(end, end.peer))
        else:
            self._rewind(end)
            self._announce(end)

    def _become_ready(self, end: End, rails: tuple[object, ...] = ()) -> None:
        end.state = State.READY
        end.lease.ready[end.id] = end
        descriptors, end.descriptors = end.descriptors, None
        deal, end.deal = end.deal, None
        if end.lease.caller:
            ready = ChannelReady(end.report(), (deal and deal.theirs) or ())
            self._context.emit(Tell(end.lease.caller.session, ready, descriptors, rails))
        self._report(end, "channel_ready", f"{end.transport} to rank {end.peer}")
        if end.note:
            self._report(end, "downgraded", end.note)
        if end.is_server:
            self.restate(end)
        for waiter in list(end.waiters):
            waiter.on_ready(end)

    def _drop_rails(self, end: End) -> None:
        for index in range(1, len(end.paths)):
            self._by_ticket.pop(tickets.for_rail(end.ticket, index), None)
        while end.rails:
            self._context.emit(Release(end.rails.popitem()[1]))

    def _unwire(self, end: End) -> None:
        self._drop_rails(end)
        self._by_ticket.pop(end.ticket, None)
        if end.deal:
            end.deal = None
            self._making.pop((end.lease, end.id), None)
            self._tell(end, FreeQueues(end.id))
        if not end.is_server:
            self._wiring.pop(end.id, None)
        if end.descriptors is not None:
            self._context.emit(Release(end.descriptors))
            end.descriptors = None

    def _rewind(self, end: End) -> None:
        self._unwire(end)
        end.state, end.id, end.ask, end.ticket, end.transport = State.WAITING, "", "", b"", None
        end.is_announced = end.is_confirmed = end.data_path = False
        end.remote, end.paths, end.note, end.shortfall = Published(), (), "", ""

    def _close(self, end: End, error: Error, *, quietly: bool = False) -> None:
        if end.state is State.CLOSED:
            return
        was_ready = end.state is State.READY
        end.state = State.CLOSED
        self._unwire(end)
        end.lease.remove(end)
        self._context.work.spend(len(end.local.regions) + len(end.remote.regions))
        for address in end.listening:
            self._listeners.release(address, end)
        self._report(
            end, "channel_closed" if was_ready else "channel_failed", str(error), error.cause
        )
        if not was_ready:
            for waiter in list(end.waiters):
                waiter.on_failed(end, error)
        elif not quietly:
            self._tell(end, ChannelClosed(end.id, error))

    def _say_gone(self, end: End, error: Error | None) -> None:
        if end.id:
            self._say(end, Drop(*_sender(end), end.id, error))
        elif error or not end.is_server:
            self._say(end, Unwant(*_sender(end), error))

    def _say(self, end: End, message: ChannelMessage) -> None:
        self._links.send(end.lease.generation.node_of(end.peer), message)

    def _report(self, end: End, kind: str, message: str, cause: str = "") -> None:
        lease = end.lease
        self._context.emit(lease.generation.news(kind, lease.rank, message, end.key.name, cause))

    def _tell(self, end: End, notice: Notice) -> None:
        if end.lease.caller:
            self._context.emit(Tell(end.lease.caller.session, notice))

    def _tell_change(self, end: End, change: Change) -> None:
        if change and end.state is State.READY:
            self._tell(end, MemoryChanged(end.id, change.remove, change.add))


def _forget(lease: Lease, wants: list[Want], is_from: Callable[[int], bool]) -> Steps[None]:
    for chunk in chunks(wants):
        for want in chunk:
            if is_from(want.rank) and lease.wants.get(want.key) is want:
                del lease.wants[want.key]
        yield


def _route_for(lease: Lease, want: Want) -> Route:
    """The key's pair stands, even if the peer's daemon has rules that differ from this one's."""
    pair = want.key.endpoints(lease.rank)
    with suppress(Unavailable):
        route = lease.route_to(want.rank, want.key.engine)
        if (route.paths[0].local, route.paths[0].remote) == pair:
            return route
    return Route((Path(*pair),))


def _rdma_route(end: End, want: Want, over: tuple[Path, ...]) -> rdma_ports.RdmaRoute:
    lease, is_named = end.lease, end.names_endpoints or want.names_endpoints
    route = rdma_ports.choose(
        lease.generation.roster, lease.rank, end.peer, over, is_named=is_named
    )
    ranks = (lease.rank, lease.drives_rdma), (end.peer, want.drives_rdma)
    unable = tuple(f"rank {rank}'s client does not drive RDMA" for rank, can in ranks if not can)
    return rdma_ports.RdmaRoute(gaps=unable) if route.paths and unable else route


def _lacks_rdma(end: End, gaps: tuple[str, ...]) -> Error:
    key = end.key
    return Unavailable(
        f"channel {key.name!r} cannot use rdma: {'; '.join(gaps)}; see `ranklink nics`, or leave "
        "the choice of transport to the daemon",
        ranks=[key.lower, key.higher],
    )


def _sender(end: End) -> tuple[ChannelKey, int]:
    return end.key, end.lease.rank


def _destroyed(end: End, rank: int) -> StaleHandle:
    return StaleHandle(f"channel {end.key.name!r} was destroyed by rank {rank}", ranks=[rank])
