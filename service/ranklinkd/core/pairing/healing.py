"""Makes a ready channel's next connection, when either rank asks for it.

    client (higher rank)                     server (lower rank)
               -- Reask ---------------->    only if it is the client's rank that asks
               <--------------- Reoffer --
               == tickets ==============>    on each of the channel's paths
               -- Redialled ------------>    says which of them got through

A rank asks again until it has the connection, so nothing here needs a timer or survives a restart.
"""

from ranklinkd.core.context import Context
from ranklinkd.core.network.links import Links
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.pairing import tickets
from ranklinkd.core.records import effects, events
from ranklinkd.core.records.effects import Rail, Redial, Release, SendNotice
from ranklinkd.core.records.messages import HealingMessage, Reask, Redialled, Reoffer
from ranklinkd.core.state.tables import End, Reconnection, State


class Healing:
    def __init__(self, context: Context, links: Links, listeners: Listeners) -> None:
        self._context = context
        self._links = links
        self._listeners = listeners
        self._servers: dict[bytes, tuple[End, int]] = {}
        """By ticket, the server ends that expect a connection, each with its path's index."""
        self._clients: dict[tuple[str, bytes], End] = {}
        """By channel id and ticket, the client ends that are dialling."""

    def expects(self, ticket: bytes) -> bool:
        return ticket in self._servers

    def ask(self, end: End, number: int) -> None:
        if not end.heals or number <= end.connection:
            return
        end.wanted_connection = max(end.wanted_connection, number)
        if end.is_server and not (end.reconnection and end.reconnection.number >= number):
            self.release(end)
            ticket = tickets.issue(self._context.random)
            end.reconnection = Reconnection(end.wanted_connection, ticket)
            for index in range(len(end.paths)):
                self._servers[tickets.for_rail(ticket, index)] = end, index
        self.resend(end)

    def resend(self, end: End) -> None:
        sender = end.key, end.lease.rank, end.id
        if end.is_server and end.reconnection:
            self._send(end, Reoffer(*sender, end.reconnection.number, end.reconnection.ticket))
        elif not end.is_server and end.wanted_connection > end.connection:
            self._send(end, Reask(*sender, end.wanted_connection))

    def release(self, end: End) -> None:
        """Gives up any connection that is being made."""
        attempt, end.reconnection = end.reconnection, None
        if attempt:
            self._clients.pop((end.id, attempt.ticket), None)
            for index in range(len(end.paths)) if end.is_server else ():
                self._servers.pop(tickets.for_rail(attempt.ticket, index), None)
            for descriptors in attempt.arrived.values():
                self._context.emit(Release(descriptors))

    def on_message(self, end: End, message: HealingMessage) -> None:
        if end.state is not State.READY or not end.heals:
            return
        match message:
            case Reask() if end.is_server:
                self.ask(end, message.number)
            case Reoffer() if not end.is_server:
                self._on_reoffer(end, message)
            case Redialled() if end.is_server:
                self._on_redialled(end, message)

    # At the client end.

    def _on_reoffer(self, end: End, offer: Reoffer) -> None:
        attempt = end.reconnection
        if attempt and attempt.paths is None:
            # One dial at a time. Its end is reported, and a rank that still waits asks again.
            return
        if attempt and attempt.ticket == offer.ticket:
            self._report_dial(end, attempt)
        elif offer.number > end.connection:
            end.reconnection = Reconnection(offer.number, offer.ticket)
            self._clients[end.id, offer.ticket] = end
            self._context.emit(Redial(end.id, offer.ticket, self._rails(end)))

    def _rails(self, end: End) -> tuple[Rail, ...]:
        node, rails = end.lease.generation.node_of(end.peer), []
        for index, path in enumerate(end.paths):
            server = path.remote.socket_address
            if node == self._context.node:
                server = self._listeners.reachable_at(server)
            rails.append(Rail(index, path.local.socket_address, server, node))
        return tuple(rails)

    def on_dialled(self, event: events.Redialled) -> None:
        end = self._clients.pop((event.channel_id, event.ticket), None)
        if end is None or end.reconnection is None:
            self._context.emit(Release(event.descriptors))
            return
        attempt = end.reconnection
        attempt.paths = event.paths
        if event.paths:
            self._hand_over(end, attempt.number, event.paths, (event.descriptors,))
        self._report_dial(end, attempt)

    def _report_dial(self, end: End, attempt: Reconnection) -> None:
        paths = attempt.paths or ()
        self._send(end, Redialled(end.key, end.lease.rank, end.id, attempt.ticket, paths))

    # At the server end.

    def on_ticket(self, event: events.TicketShown) -> None:
        end, index = self._servers.pop(event.ticket)
        assert end.reconnection
        end.reconnection.arrived[index] = event.descriptors

    def _on_redialled(self, end: End, message: Redialled) -> None:
        attempt, paths = end.reconnection, tuple(sorted(set(message.paths)))
        if attempt is None or attempt.ticket != message.ticket:
            # The client was busy with an earlier offer, and has ignored this one.
            self.resend(end)
            return
        if paths and attempt.arrived.keys() >= set(paths):
            self._hand_over(end, attempt.number, paths, tuple(map(attempt.arrived.pop, paths)))
        self.release(end)

    def _hand_over(
        self, end: End, number: int, paths: tuple[int, ...], descriptors: tuple[object, ...]
    ) -> None:
        # Only an attached rank's channel heals, and its lease ends with its session.
        assert end.lease.caller
        end.connection = number
        notice = effects.Reconnected(end.id, number, paths)
        self._context.emit(SendNotice(end.lease.caller.session, notice, descriptors))

    def _send(self, end: End, message: HealingMessage) -> None:
        self._links.send(end.lease.generation.node_of(end.peer), message)
