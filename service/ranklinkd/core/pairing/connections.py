"""Gets a channel's descriptors to both ends: the client connects, and shows the server a ticket."""

from ranklink.errors import Unavailable
from ranklinkd.core.context import Context
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.pairing import tickets
from ranklinkd.core.records.effects import Connect, Rail, Release, ShareMemory
from ranklinkd.core.records.events import Connected, TicketShown
from ranklinkd.core.records.values import Path
from ranklinkd.core.state.tables import End
from ranklinkd.core.transports.driver import Driver


class Connections:
    def __init__(self, context: Context, listeners: Listeners) -> None:
        self._context = context
        self._listeners = listeners
        self.servers: dict[bytes, tuple[End, int]] = {}
        """By ticket, the server ends that expect a connection, each with its path's index."""
        self.clients: dict[str, End] = {}
        """By channel id, the client ends that are connecting."""

    def expect(self, end: End, driver: Driver) -> None:
        """Issues a server end's ticket."""
        end.ticket = tickets.issue(self._context.random)
        end.rails = _rails(end, driver)
        self.servers[end.ticket] = end, 0
        for index in end.rails:
            self.servers[tickets.for_rail(end.ticket, index)] = end, index

    def connect(self, end: End, driver: Driver, ticket: bytes) -> None:
        """Starts connecting a client end."""
        self.clients[end.id] = end
        if driver.shares_memory:
            self._context.emit(ShareMemory(end.id, ticket))
            return
        primary = Path(end.key.client, end.key.server)
        if driver.exchanges and end.paths:
            primary = end.paths[-1]
        client, server = primary.local.socket_address, primary.remote.socket_address
        node = end.lease.generation.node_of(end.peer)
        if node == self._context.node:
            server = self._listeners.reachable_at(server)
        end.rails = _rails(end, driver)
        rails = tuple(
            Rail(i, end.paths[i].local.socket_address, end.paths[i].remote.socket_address, node)
            for i in end.rails
        )
        self._context.emit(Connect(end.id, client, server, ticket, rails))

    def on_connected(self, event: Connected) -> End | None:
        """Returns the client end, unless it has closed meanwhile."""
        end = self.clients.pop(event.channel_id, None)
        if end is None:
            self._context.emit(Release(event.descriptors))
            return None
        end.descriptors = (event.descriptors,)
        _keep(end, event.rails)
        return end

    def on_ticket(self, event: TicketShown) -> tuple[End, Unavailable | None] | None:
        """Once its primary connection has come, returns the server end and any error."""
        ticket, rails = tickets.split(event.ticket)
        if ticket not in self.servers:
            self._context.emit(Release(event.descriptors))
            return None
        end, index = self.servers.pop(ticket)
        if index:
            end.rail_descriptors[index] = event.descriptors
            return None
        end.descriptors = (event.descriptors,)
        if not end.rail_descriptors.keys() >= set(rails):
            return end, Unavailable(f"a rail of channel {end.key.name!r} never arrived")
        end.descriptors += tuple(map(end.rail_descriptors.pop, rails))
        self._release_rails(end)
        _keep(end, rails)
        return end, None

    def release(self, end: End) -> None:
        """Stops connecting an end, and closes the descriptors that its rank has not been given."""
        self._release_rails(end)
        self.servers.pop(end.ticket, None)
        if not end.is_server:
            self.clients.pop(end.id, None)
        for descriptors in end.descriptors:
            self._context.emit(Release(descriptors))
        end.ticket, end.descriptors, end.rails = b"", (), ()

    def _release_rails(self, end: End) -> None:
        for index in end.rails:
            self.servers.pop(tickets.for_rail(end.ticket, index), None)
        while end.rail_descriptors:
            self._context.emit(Release(end.rail_descriptors.popitem()[1]))


def _rails(end: End, driver: Driver) -> tuple[int, ...]:
    """After an exchange the last path is the primary connection. The control ones precede it."""
    last = len(end.paths) - 1
    if driver.exchanges:
        return tuple(range(last - driver.control_connections, last))
    return tuple(range(1, last + 1))


def _keep(end: End, connected: tuple[int, ...]) -> None:
    """Drops the rails that did not connect, and notes all that the channel lacks."""
    missing = [index for index in end.rails if index not in connected]
    # The route leaves out a device's own NIC, which such a listener serves after all.
    follows_route = end.paths and not end.paths[0].listener
    notes = [end.route.downgrade if follows_route else "", end.transport_note]
    notes += [
        f"the rail from {end.paths[index].local.address} to {end.paths[index].remote.address} is "
        "left out: it does not reach the peer's daemon"
        for index in missing
    ]
    if missing:
        end.paths = tuple(path for index, path in enumerate(end.paths) if index not in missing)
    end.note = "; ".join(filter(None, notes))
