"""The core's entry point: passes each event to the part that handles it."""

from random import Random
from typing import assert_never

from ranklink.errors import Error
from ranklinkd.core.channels.commands import Channels
from ranklinkd.core.channels.syncs import Syncs
from ranklinkd.core.context import Config, Context
from ranklinkd.core.diagnosis.diagnoser import Diagnoser
from ranklinkd.core.diagnosis.failed_jobs import FailedJobs
from ranklinkd.core.diagnosis.inspection import Inspection
from ranklinkd.core.diagnosis.stalls import Stalls
from ranklinkd.core.limits import Limits
from ranklinkd.core.membership.gathering import Gathering
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.membership.joining import Joining
from ranklinkd.core.membership.quotas import Quotas
from ranklinkd.core.membership.reconciliation import Reconciler
from ranklinkd.core.membership.relaying import Relaying
from ranklinkd.core.membership.restoring import Restoring
from ranklinkd.core.network.links import Links
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.pairing.ends import Pairing
from ranklinkd.core.records import events, messages
from ranklinkd.core.records.effects import Effect
from ranklinkd.core.records.values import Target
from ranklinkd.core.recovery.replacements import Replacements
from ranklinkd.core.recovery.rounds import Rounds
from ranklinkd.core.routing import rdma_ports
from ranklinkd.core.state.tables import End, Generation
from ranklinkd.core.timelines.reader import Reader
from ranklinkd.core.timelines.sampler import Sampler
from ranklinkd.core.work import Steps


class Node:
    def __init__(self, config: Config, random: Random) -> None:
        self.name = config.node
        self.config = config
        self._context = context = Context(config, random)
        self.links = links = Links(context, self)
        self.listeners = listeners = Listeners(context)
        self.joining = Joining(context, links, listeners)
        self._gathering = Gathering(context, links, listeners, self._on_gathered)
        self._syncs = Syncs(context, links)
        self._pairing = Pairing(context, links, listeners)
        self.jobs = jobs = Jobs(context, links, listeners, self.joining, self._pairing)
        self._reconciler = Reconciler(context, links, jobs, self._pairing)
        self._relaying = Relaying(context, links, self._reconciler)
        self._quotas = quotas = Quotas(context, jobs, self.joining, listeners)
        jobs.departure_handlers.append(self._on_departure)
        self._inspection = Inspection(context, links, jobs, self._gathering)
        self._diagnoser = Diagnoser(context, links, jobs, self.joining)
        self._stalls = Stalls(context, links, jobs, self._diagnoser)
        FailedJobs(context, jobs, self._diagnoser)
        self._timelines = Reader(context, links, jobs)
        self._sampler = Sampler(context, links, jobs, self.joining)
        self._replacements = Replacements(context, links, jobs, self._gathering)
        self._rounds = rounds = Rounds(context, links, jobs, self._reconciler, self._diagnoser)
        self._restoring = Restoring(
            context, jobs, self._reconciler, self._pairing, self._gathering, quotas, rounds.adopt
        )
        self._channels = Channels(
            context, links, listeners, self._pairing, self._syncs, self._diagnoser, quotas
        )

    @property
    def deadline(self) -> float | None:
        """When a Tick is next due."""
        return self._context.deadline

    @property
    def is_busy(self) -> bool:
        """Whether long work is under way, which continues at each Tick."""
        return self._context.work.is_ready

    @property
    def limits(self) -> Limits:
        return self._context.limits

    @property
    def ranks_gathered(self) -> int:
        """As a root, of the jobs that are forming."""
        return self._gathering.rank_count

    def expects(self, ticket: bytes) -> bool:
        return self._pairing.expects(ticket)

    def handle(self, event: events.Event, now: float) -> list[Effect]:
        context = self._context
        context.now = now
        self._on_event(event)
        self._deliver_own_messages()
        for _ in context.work.run_slice():
            self._deliver_own_messages()
        effects, context.effects = context.effects, []
        return effects

    def _deliver_own_messages(self) -> None:
        while self.links.to_self:
            self._on_message(self.name, self.links.to_self.popleft())

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.Called():
                self._context.open_calls.add(event.call)
                try:
                    self._on_command(event.call, event.command)
                except Error as error:
                    self._context.reply(event.call, error.with_traceback(None))
            case events.Received():
                if node := self.links.on_received(event.connection):
                    for message in event.messages:
                        self._on_message(node, message)
            case events.Connected():
                self._pairing.on_connected(event)
            case events.TicketShown():
                self._pairing.on_ticket(event)
            case events.ConnectFailed():
                self._pairing.on_connect_failed(event)
            case events.Reconnect():
                if end := self._ready_end(event.session, event.channel_id):
                    self._pairing.healing.ask(end, event.number)
            case events.Redialled():
                self._pairing.healing.on_dialled(event)
            case events.Cancelled():
                self._context.cancel(event.call)
            case events.LeaseAttached():
                self.jobs.on_lease_attached(event)
            case events.Detached():
                self.joining.on_detached(event.session)
                self._restoring.on_detached(event.session)
                self.jobs.on_detached(event)
            case events.ProcessEnded():
                self.jobs.on_process_ended(event)
            case events.PeerDied():
                self.jobs.on_peer_died(event)
            case events.RanksObserved():
                self._inspection.on_observed(event)
            case events.HostAnswered():
                self._diagnoser.on_host_answered(event)
            case events.ProgressChecked():
                self._stalls.on_progress(event)
            case events.PagesRead():
                self._timelines.on_read(event)
            case events.PathNoted():
                if end := self._ready_end(event.session, event.channel_id):
                    self._pairing.on_path_noted(end, event)
            case events.ChannelCut():
                if end := self._ready_end(event.session, event.channel_id):
                    self._pairing.on_cut(end, event.reason)
            case events.PathsPrepared():
                if lease := self.jobs.by_session.get(event.session):
                    self._pairing.on_paths_prepared(lease, event)
            case events.NicsChanged():
                self.listeners.rdma = rdma_ports.addresses(event.nics, self._context.config.served)
            case events.LinkUp():
                self.links.on_up(event)
            case events.LinkDown():
                self.links.on_down(event.connection)
            case events.DialFailed():
                self.links.on_dial_failed(event)
            case events.Congested():
                work = self._context.work
                change = work.pause if event.is_congested else work.resume
                change(event.generation, event.connection)
            case events.ListenerOpened():
                self.listeners.on_opened(event)
            case events.LimitsChanged():
                self._context.limits = event.limits
            case events.Tick():
                self._context.work.take_turn()
                self._context.run_timers()
            case _:
                assert_never(event)

    def _ready_end(self, session: int, channel_id: str) -> End | None:
        lease = self.jobs.by_session.get(session)
        return lease.ready.get(channel_id) if lease else None

    def _on_command(self, call: int, command: events.Command) -> None:
        jobs, channels = self.jobs, self._channels
        match command:
            case (
                events.CreateChannels()
                | events.UpdateMemory()
                | events.DestroyChannels()
                | events.CloseEndpointPair()
            ):
                channels.start(call, jobs.lease(command.lease), command)
            case events.Listen():
                channels.listen(call, jobs.lease(command.lease), command)
            case events.Join():
                jobs.check_unused("join", command.caller)
                self._quotas.check_ranks("join", command.caller, command.world_size, 1)
                self.joining.join(call, self._replacements.redirect(command))
            case events.CastVote():
                self._rounds.vote(call, command)
            case events.Restore():
                self._restoring.restore(call, command)
            case events.Diagnose():
                self._diagnoser.diagnose(call, command)
            case events.SampleJob():
                self._sampler.start(call, command)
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
                self._reconciler.on_channel_message(node, message)
            case messages.Sync():
                self.links.send(node, messages.Synced(message.number))
            case messages.Synced():
                self._syncs.on_synced(node, message)
            case messages.Enrol():
                self._on_enrol(node, message)
            case messages.Withdraw():
                self._gathering.withdraw(message)
                self._replacements.withdraw(message)
            case messages.Rejected():
                self.joining.on_rejected(message)
            case messages.Formed():
                self._reconciler.on_formed(node, message)
                self._gathering.on_formed(message)
                self._rounds.on_formed(node, message)
                self._relaying.on_formed(node, message)
            case messages.Relayed():
                self._relaying.on_relayed(node, message)
            case messages.Running():
                self._reconciler.on_running(node, message)
                self._rounds.on_running(node, message)
            case messages.Missed():
                self._reconciler.on_missed(node, message)
                self._rounds.on_missed(node, message)
            case messages.Poll() | messages.Ballot() | messages.Decided():
                self._rounds.on_message(node, message)
            case messages.Awaited():
                self._rounds.on_awaited(message)
            case messages.Found():
                self._rounds.on_found(node, message)
            case messages.Seek():
                self._replacements.on_seek(node, message)
            case messages.Gone():
                self._reconciler.on_gone(node, message)
            case messages.Stuck():
                self._stalls.on_stuck(node, message)
            case messages.Verdict():
                self._stalls.on_verdict(node, message)
            case messages.Resumed():
                self._stalls.on_resumed(node, message)
            case messages.Inspect():
                self._inspection.on_inspect(node, message)
            case messages.Inspected():
                self._diagnoser.on_inspected(node, message)
            case messages.ReadTimelines():
                self._timelines.on_question(node, message)
            case messages.TimelinesRead():
                self._sampler.on_answer(node, message)
            case messages.Ping():
                pass
            case _:
                assert_never(message)

    def _on_enrol(self, node: str, enrol: messages.Enrol) -> None:
        if formed := self.jobs.formed_with(enrol.rank, enrol.ticket):
            self.links.send(node, formed)
        elif enrol.replace:
            self._replacements.enrol(node, enrol)
            self._rounds.on_replacement(enrol.job)
        else:
            self._gathering.enrol(node, enrol)

    def _on_gathered(self, formed: messages.Formed) -> Steps[None]:
        self.jobs.on_formed(formed)
        return self._relaying.start(formed)

    def _on_departure(self, generation: Generation) -> None:
        for node, enrol in self._gathering.release(generation.id, generation.gone):
            self._on_enrol(node, enrol)

    # The methods below implement links.LinkHandler.

    def wants(self, target: Target) -> bool:
        if target.node is None:
            return self.joining.wants(target)
        return self._reconciler.wants(target) or self._rounds.wants(target)

    def on_link_up(self, node: str) -> None:
        self._forget_node(node)
        self.joining.resend(node)
        # First, or the node would ask for the roster that is about to come.
        self._relaying.on_link_up(node)
        self._reconciler.on_link_up(node)
        self._diagnoser.on_link_up(node)
        self._syncs.resend(node)
        self._stalls.on_link_up(node)

    def on_link_down(self, node: str) -> None:
        self._forget_node(node)
        self.joining.on_link_down(node)
        self._reconciler.on_link_down(node)
        self._stalls.on_link_down(node)
        self._relaying.on_link_down(node)

    def _forget_node(self, node: str) -> None:
        self._gathering.forget_node(node)
        self._replacements.forget_node(node)
        self._rounds.forget_node(node)

    def on_node_lost(self, target: Target) -> None:
        self._reconciler.on_node_lost(target)
        self._syncs.on_node_lost(target)

    def on_reached(self, target: Target, node: str) -> None:
        if target.node is None:
            self.joining.on_reached(target, node)

    def on_dial_failed(self, target: Target, error: Error) -> None:
        self.joining.on_dial_failed(target, error)
        self._relaying.on_dial_failed(target)
