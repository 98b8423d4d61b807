"""The states of a channel's end: waiting, connecting, ready, closed.

    client (higher rank)                server (lower rank)
    waiting     -- Want ------------->  waiting      either rank may have asked first
    connecting  <---------- Propose --  connecting   these two only if the transport's
                -- Answer ----------->               driver exchanges data
                <------------ Offer --
                == tickets =========>   ready        on the data connections themselves
    ready       <------------- Hold --

An end that hears of a channel which it does not have answers Drop, so the two always converge.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain

from ranklink.errors import Cause, Error, Mismatch, PeerLost, StaleHandle, Timeout, Unavailable
from ranklinkd.core.context import Context
from ranklinkd.core.network.links import Links
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.network.rank_ports import RankPorts
from ranklinkd.core.pairing import tickets
from ranklinkd.core.pairing.connections import Connections
from ranklinkd.core.pairing.encryption import Encryption, key_digest
from ranklinkd.core.pairing.healing import Healing
from ranklinkd.core.records.effects import (
    ChannelClosed,
    ChannelReady,
    FreePaths,
    MemoryChanged,
    Notice,
    PreparePaths,
    SendNotice,
)
from ranklinkd.core.records.events import (
    Connected,
    ConnectFailed,
    PathNoted,
    PathsPrepared,
    TicketShown,
)
from ranklinkd.core.records.messages import (
    Answer,
    ChannelMessage,
    Drop,
    Hold,
    Offer,
    Propose,
    Publish,
    Reask,
    Redialled,
    Reoffer,
    Unwant,
    Want,
)
from ranklinkd.core.records.values import ChannelKey, Path, Region, Route
from ranklinkd.core.state.regions import Change, Published
from ranklinkd.core.state.tables import End, Lease, State
from ranklinkd.core.transports.choice import Choice, choose, driver_of
from ranklinkd.core.transports.driver import Driver, Pair
from ranklinkd.core.transports.exchange import Exchange
from ranklinkd.core.work import Steps, chunks

_RECONNECT_PAUSE = 0.25
_MAX_CUT_ERRORS = 4096
# A published region is stored here, sent to the peer's daemon, and stored there.
_PUBLISH_COST = 3


class Pairing:
    def __init__(self, context: Context, links: Links, listeners: Listeners) -> None:
        self._context = context
        self._links = links
        self._listeners = listeners
        self._connections = Connections(context, listeners)
        self._encryption = Encryption(context, links)
        self.healing = Healing(context, links, listeners)
        self._rank_ports = RankPorts(context, listeners)
        self._preparing: dict[tuple[Lease, str], End] = {}
        """By channel id, the ends whose ranks have yet to answer a PreparePaths."""

    # What the rest of the core asks for.

    def open(self, end: End) -> None:
        """Starts pairing an end that has been added to its lease."""
        generation = end.lease.generation
        self._keep_link(end)
        is_local = generation.node_of(end.peer) == self._context.node
        requested = end.requested_transport
        is_dialled = not is_local or (requested and not driver_of(requested).shares_memory)

        def on_listening(error: Error | None) -> None:
            if error and (is_dialled or end.names_endpoints):
                problem = f"cannot create channel {end.key.name!r}: {error}"
                self.fail(end, generation.blame(type(error), error.cause, end.lease.rank, problem))
            else:
                self._announce(end)

        primary, *rails = end.listening
        for address in rails:
            # If a rail's listener cannot open, the client fails to connect and leaves it out.
            self._listeners.hold(address, end, end.lease.user, lambda _: None)
        self._listeners.hold(primary, end, end.lease.user, on_listening)

    def reopen(self, end: End) -> None:
        """Takes over an end that was ready before the daemon restarted, and is in its lease."""
        if error := end.lease.generation.gone.get(end.peer):
            self._close(end, error, quietly=True)
        elif end.state is State.READY:
            # The channel is connected, so it works even if the listener cannot open.
            for address in end.listening:
                self._listeners.hold(address, end, end.lease.user, lambda _: None)
            self._rank_ports.hold(end, end.paths)
            self._keep_link(end)
            self.resend(end)

    def destroy(self, end: End, reason: Error | None = None) -> None:
        """Ends the channel, or withdraws the request for it. The peer is not told the reason."""
        if end.state is not State.CLOSED:
            self._send_drop(end, None)
            self._close(end, reason or _destroyed(end, end.lease.rank))

    def fail(self, end: End, error: Error) -> None:
        """Ends the channel. A peer that is waiting for it gets the same error."""
        self._send_drop(end, error)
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
                self._send(end, Publish(*_sender(end), end.id, version, change.add, change.remove))
                added, removed = added + len(change.add), removed + len(change.remove)
            self._context.work.spend(_PUBLISH_COST * max(map(len, part)))
            yield
        if added or removed:
            self._report(end, "memory_updated", f"{added} regions added, {removed} removed")
        return bool(added or removed)

    def resend(self, end: End) -> None:
        """Sends the message that describes this end's state. Sending it twice does no harm."""
        lease = end.lease
        self._context.work.spend(len(end.local.regions))
        if end.state is State.WAITING:
            if end.is_announced and (end.key.automatic or not end.is_server):
                self._send(end, self._want(end))
        elif exchange := end.open_exchange:
            if end.is_server:
                proposal = exchange.paths, exchange.driver.name
                self._send(end, Propose(*_sender(end), end.want_id, end.id, *proposal))
            elif exchange.mine is not None:
                self._send(end, Answer(*_sender(end), end.id, exchange.mine))
        elif end.state is State.CONNECTING and end.is_server and end.transport:
            data = (end.exchange and end.exchange.mine) or ()
            offer = end.transport, end.ticket, end.paths, data, end.transport_note, end.heals
            self._send(
                end, Offer(end.key, lease.rank, end.want_id, end.id, *offer, key_digest(end))
            )
        else:
            self._send(end, Hold(*_sender(end), end.id, end.local.version, end.local.snapshot()))
            self.healing.resend(end)

    def _want(self, end: End) -> Want:
        lease = end.lease
        return Want(
            end.key,
            lease.rank,
            end.want_id,
            end.requested_transport,
            attached=lease.caller is not None,
            regions=end.local.snapshot(),
            names_endpoints=end.names_endpoints,
            transports=lease.transports,
            heals=lease.heals,
            can_encrypt=self._encryption.is_possible(lease),
            encrypt=self._encryption.is_required(lease),
        )

    def forget_wants(self, lease: Lease, is_from: Callable[[int], bool]) -> Steps[None]:
        """Forgets the Wants that some peers have sent so far. One that is sent again stays."""
        return _forget(lease, list(lease.wants.values()), is_from)

    def expects(self, ticket: bytes) -> bool:
        return tickets.split(ticket)[0] in self._connections.servers or self.healing.expects(ticket)

    # Events from this node's ranks and sockets.

    def on_rank_gone(self, lease: Lease, rank: int, error: Error) -> Steps[None]:
        """Closes a lease's ends to a rank that has gone, or all of them if it is its own."""
        own = rank == lease.rank
        yield from self.forget_wants(lease, lambda peer: own or peer == rank)
        for end in lease.ends() if own else lease.ends_to(rank):
            # Gone can overtake the peer's Hold. The rank must still get what the peer has sent.
            if not own and end.descriptors:
                self._become_ready(end)
            self._close(end, error, quietly=True)
            yield

    def on_paths_prepared(self, lease: Lease, event: PathsPrepared) -> None:
        end = self._preparing.pop((lease, event.channel_id), None)
        if end and (exchange := end.open_exchange):
            exchange.on_prepared(event.path_data)
            if end.is_server:
                self._finish_exchange(end, exchange)
            else:
                self.resend(end)

    def on_path_noted(self, end: End, event: PathNoted) -> None:
        before, end.note = end.paths, event.note
        # An Ascend path never comes back, and a socket is lost only if its channel heals.
        end.paths = tuple(
            path._replace(is_lost=bool(event.lost_paths >> index & 1))
            if end.heals or path.nic or (path.listener and not path.is_lost)
            else path
            for index, path in enumerate(before)
        )
        changed = [path for path, old in zip(end.paths, before, strict=True) if path != old]
        if end.heals:
            # Each note tells of a connection that was lost, though its path may be there still.
            self._report(end, "path_lost", end.note)
            changed = [path for path in changed if not path.is_lost]
        if changed:
            has_lost = any(path.is_lost for path in changed)
            self._report(end, "path_lost" if has_lost else "path_regained", end.note)

    def on_cut(self, end: End, reason: str) -> None:
        """Each end's error names the other. The peer's is stored, as the link may be down too."""
        lease = end.lease
        mine, theirs = (
            lease.generation.blame(PeerLost, Cause.LINK_DOWN, rank, f"cannot be reached: {why}")
            for rank, why in ((end.peer, reason), (lease.rank, f"as it sees it, {reason}"))
        )
        lease.cut_errors[end.id] = theirs
        if len(lease.cut_errors) > _MAX_CUT_ERRORS:
            del lease.cut_errors[next(iter(lease.cut_errors))]
        self._send_drop(end, theirs)
        self._close(end, mine)

    def on_connected(self, event: Connected) -> None:
        end = self._connections.on_connected(event)
        if end and end.is_confirmed:
            self._become_ready(end)

    def on_connect_failed(self, event: ConnectFailed) -> None:
        end = self._connections.clients.get(event.channel_id)
        if end is None:
            return
        if not isinstance(event.error, Timeout):
            self.fail(end, event.error)
            return
        end.connect_error = event.error
        self._send_drop(end, None)
        self._reset(end)
        self._context.after(_RECONNECT_PAUSE, lambda: self._announce(end))

    def on_ticket(self, event: TicketShown) -> None:
        if self.healing.expects(event.ticket):
            self.healing.on_ticket(event)
        elif arrived := self._connections.on_ticket(event):
            end, error = arrived
            if error:
                self.fail(end, error)
            else:
                self._become_ready(end)

    # Messages from the other end.

    def on_message(self, lease: Lease, message: ChannelMessage) -> None:
        end = lease.find(message.key)
        match message:
            case Want():
                self._on_want(lease, end, message)
            case Unwant():
                lease.wants.pop(message.key, None)
                if message.error and end and end.state is State.WAITING:
                    self._send_drop(end, None)
                    self._close(end, message.error)
            case Offer() if end and end.id == message.id and end.open_exchange:
                self._on_choice(end, message)
            case Offer() | Propose() if end and end.id == message.id:
                self.resend(end)
            case Offer() | Propose() if (
                end and end.state is State.WAITING and end.want_id == message.want_id
            ):
                self._on_choice(end, message)
            case Answer() if end and end.id == message.id:
                if exchange := end.open_exchange:
                    exchange.theirs = message.path_data
                    self._finish_exchange(end, exchange)
            case Hold() if end and end.id == message.id:
                self._on_hold(end, message)
            case Publish() if end and end.id == message.id:
                change = end.remote.follow(message.version, message.add, message.remove)
                self._tell_change(end, change)
            case Reask() | Reoffer() | Redialled() if end and end.id == message.id:
                self.healing.on_message(end, message)
            case Drop():
                if end and end.id == message.id:
                    self._on_drop(end, message.error)
            case _:
                drop = Drop(message.key, lease.rank, message.id, lease.cut_errors.get(message.id))
                self._links.send(lease.generation.node_of(message.rank), drop)

    def _on_want(self, lease: Lease, end: End | None, want: Want) -> None:
        is_server = lease.rank == want.key.lower
        if is_server and end and end.state is not State.WAITING:
            if end.want_id == want.want_id:
                return
            # A new Want means that the client no longer has this channel.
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

    def _on_choice(self, end: End, message: Propose | Offer) -> None:
        """At the client end, which follows the server's choice of transport."""
        end.state, end.id, end.transport = State.CONNECTING, message.id, message.transport
        try:
            driver = driver_of(message.transport)
            if isinstance(message, Offer):
                self._encryption.check_offer(end, message, driver)
        except Unavailable as error:
            self.fail(end, error.with_traceback(None))
            return
        paths = tuple(map(Path.reversed, message.paths))
        if isinstance(message, Propose):
            end.data_path = True
            self._start_exchange(end, driver, paths, None)
            return
        end.data_path, end.transport_note = bool(message.ticket), message.note
        end.heals = message.heals and end.lease.heals and bool(paths)
        if end.exchange:
            paths = end.exchange.finish_at_client(paths, message.path_data)
        if message.key_digest:
            self._encryption.derive_key(end, message.ticket)
        if key_digest(end) != message.key_digest:
            self._send_drop(end, None)
            self._reset(end)
            self._announce(end)
        elif end.data_path:
            end.paths = paths
            self._connections.connect(end, driver, message.ticket)
        else:
            self.resend(end)

    def _on_hold(self, end: End, hold: Hold) -> None:
        self._tell_change(end, end.remote.replace(hold.version, hold.regions))
        end.is_confirmed = True
        if end.state is State.CONNECTING and (end.descriptors or not end.data_path):
            self._become_ready(end)

    def _on_drop(self, end: End, error: Error | None) -> None:
        if error or end.state is State.READY:
            self._close(end, error or _destroyed(end, end.peer))
        else:
            self._reset(end)
            self._announce(end)

    # Changes of state.

    def _announce(self, end: End) -> None:
        if end.state is not State.WAITING:
            return
        end.is_announced = True
        if end.is_server and end.key in end.lease.wants:
            self._pair(end, end.lease.wants.pop(end.key))
        else:
            end.want_id = self._context.new_id()
            self.resend(end)

    def _pair(self, end: End, want: Want) -> None:
        """At the server end, once both ranks have asked."""
        try:
            choice = choose(self._describe(end, want))
            if choice.is_encrypted:
                self._encryption.check_ranks(end, want)
        except (Mismatch, Unavailable) as error:
            self.fail(end, error.with_traceback(None))
            return
        end.state, end.want_id, end.id = State.CONNECTING, want.want_id, self._context.new_id()
        end.data_path = choice.pair.has_data_path
        end.ranks_heal = want.heals and end.lease.heals
        end.remote.update(1, want.regions)
        self._context.work.spend(len(want.regions))
        self._follow(end, choice)

    def _describe(self, end: End, want: Want) -> Pair:
        key, lease, requested = end.key, end.lease, end.requested_transport
        if requested and want.transport and requested != want.transport:
            raise Mismatch(
                f"transport differs for channel {key.name!r}: rank {key.lower} asks for "
                f"{requested} and rank {key.higher} for {want.transport}",
                ranks=[key.lower, key.higher],
            )
        return Pair(
            key,
            lease.generation.roster,
            Route(end.route.paths[:1]) if want.names_endpoints else end.route,
            requested or want.transport,
            names_endpoints=end.names_endpoints or want.names_endpoints,
            is_local=lease.generation.node_of(end.peer) == self._context.node,
            has_data_path=want.attached and lease.caller is not None,
            can_share_memory=self._context.config.has_shm,
            rank_transports=(lease.transports, want.transports),
            must_encrypt=want.encrypt or self._encryption.is_required(lease),
        )

    def _follow(self, end: End, choice: Choice) -> None:
        """Sends a Propose if the chosen driver's exchange is still to come, and else an Offer."""
        driver = choice.driver
        end.transport = driver.name
        if driver.exchanges and not end.exchange:
            self._start_exchange(end, driver, choice.paths, choice)
        else:
            end.transport_note, end.heals = choice.note, driver.heals and end.ranks_heal
            if end.data_path:
                end.paths = choice.paths
                self._connections.expect(end, driver)
            if choice.is_encrypted:
                self._encryption.derive_key(end, end.ticket)
        self.resend(end)

    def _start_exchange(
        self, end: End, driver: Driver, paths: tuple[Path, ...], choice: Choice | None
    ) -> None:
        if driver.ranks_listen:
            host = (end.route.routed or end.route.paths[0]).local.address
            paths = self._rank_ports.assign(end, host, paths)
        end.exchange = Exchange(driver, paths, self._listeners, choice)
        self._preparing[end.lease, end.id] = end
        peer_node = end.lease.generation.node_of(end.peer)
        self._tell(end, PreparePaths(end.id, end.exchange.paths_to_prepare, driver.name, peer_node))

    def _finish_exchange(self, end: End, exchange: Exchange) -> None:
        try:
            choice = exchange.finish_at_server()
        except Unavailable as error:
            self.fail(end, error.with_traceback(None))
            return
        if choice:
            self._follow(end, choice)

    def _become_ready(self, end: End) -> None:
        end.state = State.READY
        end.lease.ready[end.id] = end
        end.lease.last_ready_at = self._context.now
        descriptors, end.descriptors = end.descriptors, ()
        exchange, end.exchange = end.exchange, None
        secret, end.secret = end.secret, b""
        if exchange:
            self._rank_ports.hold(end, end.paths)
        if end.lease.caller:
            ready = ChannelReady(end.report(), (exchange and exchange.theirs) or (), secret)
            self._context.emit(SendNotice(end.lease.caller.session, ready, descriptors))
        self._report(end, "channel_ready", f"{end.transport} to rank {end.peer}")
        if end.note:
            self._report(end, "downgraded", end.note)
        if end.is_server:
            self.resend(end)
        for waiter in list(end.waiters):
            waiter.on_ready(end)

    def _reset(self, end: End) -> None:
        """Puts an end that was connecting back to waiting."""
        self._stop_connecting(end)
        end.state, end.id, end.want_id, end.transport = State.WAITING, "", "", None
        end.is_announced = end.is_confirmed = end.data_path = end.heals = False
        end.is_encrypted = False
        end.remote, end.paths, end.note, end.transport_note = Published(), (), "", ""

    def _close(self, end: End, error: Error, *, quietly: bool = False) -> None:
        if end.state is State.CLOSED:
            return
        was_ready = end.state is State.READY
        end.state = State.CLOSED
        self._stop_connecting(end)
        end.lease.remove(end)
        self._context.work.spend(len(end.local.regions) + len(end.remote.regions))
        for address in end.listening:
            self._listeners.release(address, end)
        kind = "channel_closed" if was_ready else "channel_failed"
        self._report(end, kind, str(error), error.cause)
        if not was_ready:
            for waiter in list(end.waiters):
                waiter.on_failed(end, error)
        elif not quietly:
            self._tell(end, ChannelClosed(end.id, error))

    def _stop_connecting(self, end: End) -> None:
        self._connections.release(end)
        self.healing.release(end)
        self._rank_ports.hold(end, ())
        end.secret = b""
        if end.exchange:
            end.exchange = None
            self._preparing.pop((end.lease, end.id), None)
            self._tell(end, FreePaths(end.id))

    # Output: messages to the other end, notices to this end's rank, and events for users.

    def _keep_link(self, end: End) -> None:
        generation = end.lease.generation
        generation.contacts.add(generation.node_of(end.peer))
        self._links.dial(generation.target_of(end.peer))

    def _send(self, end: End, message: ChannelMessage) -> None:
        self._links.send(end.lease.generation.node_of(end.peer), message)

    def _send_drop(self, end: End, error: Error | None) -> None:
        if end.id:
            self._send(end, Drop(*_sender(end), end.id, error))
        elif error or not end.is_server:
            self._send(end, Unwant(*_sender(end), error))

    def _tell(self, end: End, notice: Notice) -> None:
        if end.lease.caller:
            self._context.emit(SendNotice(end.lease.caller.session, notice))

    def _tell_change(self, end: End, change: Change) -> None:
        if change and end.state is State.READY:
            self._tell(end, MemoryChanged(end.id, change.remove, change.add))

    def _report(self, end: End, kind: str, message: str, cause: str = "") -> None:
        lease = end.lease
        event = lease.generation.announcement(kind, lease.rank, message, end.key.name, cause)
        self._context.emit(event)


def _forget(lease: Lease, wants: list[Want], is_from: Callable[[int], bool]) -> Steps[None]:
    for chunk in chunks(wants):
        for want in chunk:
            if is_from(want.rank) and lease.wants.get(want.key) is want:
                del lease.wants[want.key]
        yield


def _route_for(lease: Lease, want: Want) -> Route:
    """Keeps the key's endpoints, even if the peer's daemon chose them by other rules."""
    pair = want.key.endpoints(lease.rank)
    with suppress(Unavailable):
        route = lease.route_to(want.rank, want.key.engine)
        if (route.paths[0].local, route.paths[0].remote) == pair:
            return route
    return Route((Path(*pair),))


def _sender(end: End) -> tuple[ChannelKey, int]:
    return end.key, end.lease.rank


def _destroyed(end: End, rank: int) -> StaleHandle:
    return StaleHandle(f"channel {end.key.name!r} was destroyed by rank {rank}", ranks=[rank])
