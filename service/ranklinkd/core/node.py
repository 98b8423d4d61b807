"""The core's one door: routes each event to the part that it concerns."""

from random import Random
from typing import assert_never

from ranklink.errors import Error, InvalidArgument
from ranklinkd.core import events, messages
from ranklinkd.core.channels import Channels
from ranklinkd.core.context import Config, Context
from ranklinkd.core.effects import Effect
from ranklinkd.core.jobs import Jobs
from ranklinkd.core.joining import Joining
from ranklinkd.core.links import Links
from ranklinkd.core.listeners import Listeners
from ranklinkd.core.pairing import Pairing
from ranklinkd.core.rendezvous import Rendezvous
from ranklinkd.core.syncs import Syncs
from ranklinkd.core.values import Target


class Node:
    def __init__(self, config: Config, random: Random) -> None:
        self.name = config.node
        self._context = context = Context(config, random)
        self.links = links = Links(context, self)
        self.listeners = listeners = Listeners(context)
        self.joining = Joining(context, links, listeners)
        self._rendezvous = Rendezvous(context, links, listeners)
        self._syncs = Syncs(context, links)
        self._pairing = Pairing(context, links, listeners)
        self._channels = Channels(context, links, listeners, self._pairing, self._syncs)
        self.jobs = Jobs(context, links, listeners, self.joining, self._pairing)

    @property
    def deadline(self) -> float | None:
        """When a Tick is next due."""
        return self._context.deadline

    def handle(self, event: events.Event, now: float) -> list[Effect]:
        context = self._context
        context.now = now
        self._on_event(event)
        while self.links.to_self:
            self._on_message(self.name, self.links.to_self.popleft())
        effects, context.effects = context.effects, []
        return effects

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.Called():
                try:
                    self._on_command(event.call, event.command)
                except Error as error:
                    self._context.reply(event.call, error)
            case events.Received():
                if node := self.links.sender(event.connection):
                    for message in event.messages:
                        self._on_message(node, message)
            case events.Wired():
                self._pairing.on_wired(event)
            case events.TicketShown():
                self._pairing.on_ticket(event)
            case events.WiringFailed():
                self._pairing.on_wiring_failed(event)
            case events.Cancelled():
                self._context.cancel(event.call)
            case events.Adopted():
                self.jobs.on_adopted(event)
            case events.Detached():
                self.joining.on_detached(event.session)
                self.jobs.on_detached(event.session)
            case events.PathNoted():
                lease = self.jobs.by_session.get(event.session)
                if lease and event.channel_id in lease.ready:
                    lease.ready[event.channel_id].note = event.note
            case events.LinkUp():
                self.links.on_up(event)
            case events.LinkDown():
                self.links.on_down(event.connection)
            case events.DialFailed():
                self.links.on_dial_failed(event)
            case events.ListenerOpened():
                self.listeners.on_opened(event)
            case events.Tick():
                self._context.run_timers()
            case _:
                assert_never(event)

    def _on_command(self, call: int, command: events.Command) -> None:
        jobs, channels = self.jobs, self._channels
        match command:
            case events.CreateChannels():
                channels.create(call, jobs.lease(command.lease), command)
            case events.UpdateMemory():
                channels.update_memory(call, jobs.lease(command.lease), command)
            case events.DestroyChannels():
                channels.destroy(call, jobs.lease(command.lease), command)
            case events.CloseEndpointPair():
                channels.close_pair(call, jobs.lease(command.lease), command)
            case events.Listen():
                channels.listen(call, jobs.lease(command.lease), command)
            case events.Join():
                session = command.caller.session if command.caller else -1
                if session in jobs.by_session or self.joining.of_session(session):
                    raise InvalidArgument(
                        "join: this token's attach socket serves a rank already; "
                        "expected a socket of its own for each join"
                    )
                self.joining.join(call, command)
            case events.Renew():
                self._context.reply(call, jobs.renew(jobs.lease(command.lease)))
            case events.Leave():
                jobs.leave(command)
                self._context.reply(call)
            case _:
                assert_never(command)

    def _on_message(self, node: str, message: messages.Message) -> None:
        match message:
            case messages.AboutChannel():
                self.jobs.on_channel_message(node, message)
            case messages.Sync():
                self.links.send(node, messages.Synced(message.number))
            case messages.Synced():
                self._syncs.on_synced(node, message)
            case messages.Enrol():
                if formed := self.jobs.formed_with(message.rank, message.ticket):
                    self.links.send(node, formed)
                elif formed := self._rendezvous.enrol(node, message):
                    self.jobs.on_formed(formed)
            case messages.Withdraw():
                self._rendezvous.withdraw(message)
            case messages.Rejected():
                self.joining.on_rejected(message)
            case messages.Formed():
                self.jobs.on_formed(message)
            case messages.Missed():
                self.jobs.on_missed(node, message)
            case messages.Gone():
                self.jobs.on_gone(message)
            case messages.Ping():
                pass
            case _:
                assert_never(message)

    # What follows is links.LinkUser.

    def wants(self, target: Target) -> bool:
        return self.jobs.wants(target) if target.node else self.joining.wants(target)

    def on_link_up(self, node: str) -> None:
        self._rendezvous.forget_node(node)
        self.joining.restate(node)
        self.jobs.restate(node)
        self._syncs.restate(node)

    def on_link_down(self, node: str) -> None:
        self._rendezvous.forget_node(node)
        self.joining.on_link_down(node)
        self.jobs.on_link_down()

    def on_reached(self, target: Target, node: str) -> None:
        if target.node is None:
            self.joining.on_reached(target, node)

    def on_dial_failed(self, target: Target, error: Error) -> None:
        self.joining.on_dial_failed(target, error)
