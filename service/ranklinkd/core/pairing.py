"""The life of a channel's end: waiting, connecting, ready, closed.

    client (higher rank)                server (lower rank)
    waiting     -- Want ------------->  waiting      either may have asked first
    connecting  <------------ Offer --  connecting
                == tickets =========>   ready        on the data connections themselves
    ready       <------------- Hold --

An end that is told of a channel which it does not have answers Drop, so the two always converge.
"""

from collections.abc import Iterable
from contextlib import suppress

from ranklink.errors import Error, Mismatch, StaleHandle, Timeout, Unavailable
from ranklinkd.core import tickets
from ranklinkd.core.context import Context
from ranklinkd.core.effects import (
    ChannelClosed,
    ChannelReady,
    MemoryChanged,
    Notice,
    Rail,
    Release,
    Tell,
    Wire,
)
from ranklinkd.core.events import TicketShown, Wired, WiringFailed
from ranklinkd.core.links import Links
from ranklinkd.core.listeners import Listeners
from ranklinkd.core.memory import Change, Published
from ranklinkd.core.messages import ChannelMessage, Drop, Hold, Offer, Publish, Unwant, Want
from ranklinkd.core.model import End, Lease, State
from ranklinkd.core.values import ChannelKey, Path, Region, Route, Transport

_REDIAL_PAUSE = 0.25


class Pairing:
    def __init__(self, context: Context, links: Links, listeners: Listeners) -> None:
        self._context = context
        self._links = links
        self._listeners = listeners
        self._by_ticket: dict[bytes, tuple[End, int]] = {}
        """With the index of the path that each is for."""
        self._wiring: dict[str, End] = {}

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
        """Takes on an end that was ready before the daemon restarted."""
        end.state, end.is_claimed = State.READY, True
        end.lease.add(end)
        end.lease.ready[end.id] = end
        # The channel is connected, so it does not depend on the listener.
        self._listeners.hold(end.endpoints[0].socket_address, end, end.lease.user, lambda _: None)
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

    def publish(self, end: End, add: Iterable[Region], remove: Iterable[str] = ()) -> bool:
        """Returns whether anything changed."""
        before = len(end.local.regions)
        if change := end.local.update(add, remove):
            end.lease.region_count += len(end.local.regions) - before
            version = end.local.version
            self._say(end, Publish(*_sender(end), end.id, version, change.add, change.remove))
            summary = f"{len(change.add)} regions added, {len(change.remove)} removed"
            self._report(end, "memory_updated", summary)
        return bool(change)

    def restate(self, end: End) -> None:
        """Tells the other end where this one stands."""
        if end.state is State.WAITING:
            if end.is_announced and (end.key.automatic or not end.is_server):
                attached = end.lease.caller is not None
                regions, is_named = end.local.snapshot(), end.names_endpoints
                self._say(end, Want(*_sender(end), end.ask, end.wish, attached, regions, is_named))
        elif end.state is State.CONNECTING and end.is_server and end.transport:
            self._say(
                end, Offer(*_sender(end), end.ask, end.id, end.transport, end.ticket, end.paths)
            )
        else:
            self._say(end, Hold(*_sender(end), end.id, end.local.version, end.local.snapshot()))

    def on_rank_gone(self, lease: Lease, rank: int, error: Error) -> None:
        """Closes a lease's ends to a rank that has gone, or all of them if it is its own."""
        own = rank == lease.rank
        lease.wants = {k: want for k, want in lease.wants.items() if want.rank != rank}
        for end in lease.ends() if own else lease.ends_to(rank):
            # The root's news can overtake the peer's Hold, and what the peer sent must arrive.
            if not own and end.descriptors is not None:
                self._become_ready(end)
            self._close(end, error, quietly=True)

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
            case Offer() if end and end.id == message.id:
                self.restate(end)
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
                drop = Drop(message.key, lease.rank, message.id, None)
                self._links.send(lease.generation.node_of(message.rank), drop)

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
        end.transport = end.wish or want.transport or (Transport.SHM if is_local else Transport.TCP)
        end.state, end.ask, end.id = State.CONNECTING, want.ask, self._context.new_id()
        end.remote.update(want.regions)
        end.data_path = want.attached and end.lease.caller is not None
        if end.data_path:
            end.ticket = tickets.issue(self._context.random)
            self._by_ticket[end.ticket] = end, 0
        if end.data_path and end.transport is Transport.TCP:
            end.paths = end.route.paths[: 1 if want.names_endpoints else None]
            for index in range(1, len(end.paths)):
                self._by_ticket[tickets.for_rail(end.ticket, index)] = end, index
        self.restate(end)

    def _on_offer(self, end: End, offer: Offer) -> None:
        end.state, end.id, end.transport = State.CONNECTING, offer.id, offer.transport
        end.data_path = bool(offer.ticket)
        if not end.data_path:
            self.restate(end)
            return
        self._wiring[end.id] = end
        client, server = end.key.client.socket_address, end.key.server.socket_address
        node = end.lease.generation.node_of(end.peer)
        if node == self._context.node:
            server = self._listeners.reachable_at(server)
        end.paths = tuple(path.reversed() for path in offer.paths)
        rails = tuple(
            Rail(index, path.local.socket_address, path.remote.socket_address, node)
            for index, path in enumerate(end.paths[1:], 1)
        )
        self._context.emit(Wire(end.id, offer.transport, client, server, offer.ticket, rails))

    def _on_hold(self, end: End, hold: Hold) -> None:
        self._tell_change(end, end.remote.follow(hold.version, hold.regions, end.remote.regions))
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
        if end.lease.caller:
            self._context.emit(
                Tell(end.lease.caller.session, ChannelReady(end.report()), descriptors, rails)
            )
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
        if not end.is_server:
            self._wiring.pop(end.id, None)
        if end.descriptors is not None:
            self._context.emit(Release(end.descriptors))
            end.descriptors = None

    def _rewind(self, end: End) -> None:
        self._unwire(end)
        end.state, end.id, end.ask, end.ticket, end.transport = State.WAITING, "", "", b"", None
        end.is_announced = end.is_confirmed = end.data_path = False
        end.remote, end.paths, end.note = Published(), (), ""

    def _close(self, end: End, error: Error, *, quietly: bool = False) -> None:
        if end.state is State.CLOSED:
            return
        was_ready = end.state is State.READY
        end.state = State.CLOSED
        self._unwire(end)
        end.lease.remove(end)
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


def _route_for(lease: Lease, want: Want) -> Route:
    """The key's pair stands, even if the peer's daemon has rules that differ from this one's."""
    pair = want.key.endpoint(lease.rank), want.key.endpoint(want.rank)
    with suppress(Unavailable):
        route = lease.route_to(want.rank, want.key.engine)
        if (route.paths[0].local, route.paths[0].remote) == pair:
            return route
    return Route((Path(*pair),))


def _sender(end: End) -> tuple[ChannelKey, int]:
    return end.key, end.lease.rank


def _destroyed(end: End, rank: int) -> StaleHandle:
    return StaleHandle(f"channel {end.key.name!r} was destroyed by rank {rank}", ranks=[rank])
