"""Generations and leases: who is in a job, and what happens when a rank dies or leaves.

Every departure goes through `record_departure`. The rank's node tells the root and the nodes that
it has channels with, and the root tells every node.
"""

from collections.abc import Callable, Iterable

from ranklink.errors import Cause, Error, InvalidArgument, PeerLost, StaleHandle
from ranklinkd.core.context import Context
from ranklinkd.core.membership.joining import Joining
from ranklinkd.core.network.links import Links
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.pairing.ends import Pairing
from ranklinkd.core.records.effects import RankGone, SendNotice, UnwatchProcess, WatchProcess
from ranklinkd.core.records.events import Detached, LeaseAttached, Leave, PeerDied, ProcessEnded
from ranklinkd.core.records.messages import Formed, Missed, Running
from ranklinkd.core.records.reports import Joined
from ranklinkd.core.records.values import Caller, Roster, Target
from ranklinkd.core.state.tables import Generation, Lease, Returning
from ranklinkd.core.work import ITEMS_PER_STEP, Steps, chunks

_LEASE_BYTES = 16
# An ended generation is kept for diagnosis, and to answer messages that arrive late.
_REMEMBERED_SECONDS = 600.0
_MAX_REMEMBERED = 128
_REMOTE_CHECK_SECONDS = 60.0
# How long a rank whose process cannot be watched has to come back after a restart.
_RETURN_SECONDS = 60.0
_RELAY_SECONDS_PER_NODE = 0.001
_RELAYED_PER_STEP = 8


class Jobs:
    def __init__(
        self,
        context: Context,
        links: Links,
        listeners: Listeners,
        joining: Joining,
        pairing: Pairing,
    ) -> None:
        self._context = context
        self._links = links
        self._listeners = listeners
        self._joining = joining
        self._pairing = pairing
        self.running: dict[str, Generation] = {}
        self.ended: dict[str, Generation] = {}
        self.leases: dict[str, Lease] = {}
        self.by_session: dict[int, Lease] = {}
        """A lease that has ended stays here until its session does."""
        self.departure_handlers: list[Callable[[Generation], None]] = []
        """Called once this node's ranks have been told of a departure."""
        self.gone_handlers: list[Callable[[Generation, int], None]] = []
        """Called as soon as a rank's departure is recorded."""
        self.lease_handlers: list[Callable[[Generation], object]] = []
        """Called for each new lease."""

    def lease(self, lease_id: str) -> Lease:
        if lease := self.leases.get(lease_id):
            return lease
        raise StaleHandle(
            "this node has no such lease: the rank has left or stopped renewing, and must join "
            "again; or the daemon has restarted, and the rank must call Restore"
        )

    def known(self, generation_id: str) -> Generation | None:
        return self.running.get(generation_id) or self.ended.get(generation_id)

    def running_here(self) -> list[Generation]:
        return [each for each in self.running.values() if each.has_living(self._context.node)]

    def check_unused(self, operation: str, caller: Caller | None) -> None:
        if caller and (
            caller.session in self.by_session or self._joining.of_session(caller.session)
        ):
            raise InvalidArgument(
                f"{operation}: this token's attach socket has served a rank already; "
                "expected a socket of its own for each"
            )

    def on_formed(self, formed: Formed) -> Generation:
        """Gives a lease to each rank that waits here. The others joined before a restart."""
        generation = self.known(formed.roster.generation) or self._add_generation(formed)
        self._admit(generation)
        return generation

    def resume(self, generation: Generation) -> None:
        """After a decision, which may have given this node new ranks or made it the root."""
        here = self._context.node
        is_root = generation.root == here and len(generation.gone) < generation.size
        if (is_root or generation.has_living(here)) and generation.id not in self.running:
            self.running[generation.id] = generation
            self.ended.pop(generation.id, None)
        if generation.id in self.running:
            self._context.stop(generation.timer)
            self._link_to_root(generation)
            self._admit(generation)

    def _admit(self, generation: Generation) -> None:
        absent = []
        for rank in list(generation.returning):
            member = generation.roster.members[rank]
            if joiner := self._joining.take(member.ticket):
                request = joiner.request
                lease_id = self._context.new_id(_LEASE_BYTES)
                lease = Lease(lease_id, generation, rank, request.caller, request.lease_ttl)
                missed = self.add_lease(lease, "joined")
                self._context.reply(
                    joiner.call, Joined(lease.id, self.renew(lease), generation.roster)
                )
                self.ask_again(lease, missed)
            else:
                absent.append(rank)
        if absent:
            self._context.work.add(generation.id, self._await_returns(generation, absent))
        self._end_if_empty(generation)

    def _add_generation(self, formed: Formed) -> Generation:
        roster, here = formed.roster, self._context.node
        generation = self.running[roster.generation] = Generation(roster, formed.owner)
        generation.returning = {rank: Returning() for rank in generation.living(here)}
        self._context.log(
            "info", "job running", job=roster.job, generation=generation.id, ranks=generation.size
        )
        self._link_to_root(generation)
        return generation

    def _link_to_root(self, generation: Generation) -> None:
        """Or, at the root, to every node."""
        nodes = generation.targets if generation.root == self._context.node else [generation.root]
        if new := [node for node in nodes if node not in generation.contacts]:
            generation.contacts.update(new)
            self._context.work.add(generation.id, self._dial(generation.targets, new))

    def _dial(self, targets: dict[str, Target], nodes: list[str]) -> Steps[None]:
        for node in nodes:
            self._links.dial(targets[node])
            yield

    def keep_link(self, generation: Generation, node: str) -> None:
        if node in generation.targets:
            generation.contacts.add(node)
            self._links.dial(generation.targets[node])

    def _await_returns(self, generation: Generation, ranks: list[int]) -> Steps[None]:
        for rank in ranks:
            if rank in generation.returning:
                self._await_return(generation, rank)
            yield

    def _await_return(self, generation: Generation, rank: int) -> None:
        member, returning = generation.roster.members[rank], generation.returning[rank]
        if cause := self._joining.withdrawn.pop(member.ticket, None):
            self.end(generation, rank, cause, f"{cause} just as the job formed")
        elif not returning.is_awaited:
            self._context.emit(WatchProcess(generation.id, rank, member))
            if not member.pid:
                problem = f"did not come back within {_RETURN_SECONDS:g} s of its daemon's restart"
                returning.expiry = self._context.after(
                    _RETURN_SECONDS, lambda: self.end(generation, rank, Cause.DIED, problem)
                )
        returning.is_awaited = True

    def _stop_awaiting(self, generation: Generation, rank: int) -> set[str]:
        returning = generation.returning.pop(rank, None) or Returning()
        self._context.stop(returning.expiry)
        if returning.is_awaited:
            self._context.emit(UnwatchProcess(generation.id, rank))
        return returning.missed

    def formed_with(self, rank: int, ticket: str) -> Formed | None:
        """The generation that a join already belongs to, if its Formed message was lost."""
        for generation in self.running.values():
            if rank < generation.size and generation.roster.members[rank].ticket == ticket:
                return Formed(generation.roster, generation.owner)
        return None

    def add_lease(self, lease: Lease, how: str) -> set[str]:
        """Returns the nodes whose messages for the rank were dropped while it was away."""
        generation = lease.generation
        self.leases[lease.id] = generation.leases[lease.rank] = lease
        if lease.caller:
            self._attach(lease, lease.caller)
        for handler in self.lease_handlers:
            handler(generation)
        self._context.emit(
            generation.announcement(how, lease.rank, f"one of {generation.size} ranks")
        )
        return self._stop_awaiting(generation, lease.rank)

    def ask_again(self, lease: Lease, nodes: set[str]) -> None:
        for node in sorted(nodes):
            self._links.send(node, Missed(lease.generation.id, lease.rank))

    def _attach(self, lease: Lease, caller: Caller) -> None:
        lease.caller = caller
        self.by_session[caller.session] = lease
        lease.generation.uids |= {caller.uid}
        lease.generation.labels = lease.generation.labels or caller.labels
        if gone := lease.generation.gone.copy():
            steps = self._send_departures(caller, lease.generation.roster, gone)
            self._context.work.add(lease.generation.id, steps)

    def _send_departures(
        self, caller: Caller, roster: Roster, gone: dict[int, Error]
    ) -> Steps[None]:
        for rank, error in gone.items():
            notice = RankGone(rank, error, roster.members[rank].replacement_ticket)
            self._context.emit(SendNotice(caller.session, notice))
            yield

    def renew(self, lease: Lease) -> float:
        """Returns how long the lease now lasts, or 0 if it lasts as long as its process."""
        self._context.stop(lease.expiry)
        if lease.caller:
            return 0.0
        problem = f"did not renew its lease within {lease.ttl:g} s"
        lease.expiry = self._context.after(
            lease.ttl, lambda: self.end(lease.generation, lease.rank, Cause.DIED, problem)
        )
        return lease.ttl

    def unattached(self, lease_id: str) -> Lease:
        lease = self.lease(lease_id)
        if lease.caller:
            raise InvalidArgument("attach: the lease is attached already; expected one that is not")
        return lease

    def on_lease_attached(self, event: LeaseAttached) -> None:
        lease = self.unattached(event.lease)
        self._attach(lease, event.caller)
        self.renew(lease)

    def leave(self, command: Leave) -> None:
        lease = self.leases.get(command.lease)
        if lease and command.error:
            self.depart(lease.generation, lease.rank, command.error)
        elif lease:
            self.end(lease.generation, lease.rank, Cause.LEFT, "has left the job")

    def on_detached(self, event: Detached) -> None:
        if lease := self.by_session.pop(event.session, None):
            generation = lease.generation
            if generation.roster.members[lease.rank].ticket != lease.ticket:
                return
            death = generation.blame(PeerLost, Cause.DIED, lease.rank, event.reason)
            self.depart(generation, lease.rank, event.goodbye or death)
            if event.activity and generation.gone[lease.rank].cause != Cause.LEFT:
                generation.last_activity[lease.rank] = event.activity, self._context.now

    def on_process_ended(self, event: ProcessEnded) -> None:
        generation = self.running.get(event.generation)
        if generation and event.rank in generation.returning:
            problem = "ended while its daemon was down"
            death = generation.blame(PeerLost, Cause.DIED, event.rank, problem)
            self.depart(generation, event.rank, event.goodbye or death)

    def on_peer_died(self, event: PeerDied) -> None:
        lease = self.by_session.get(event.session)
        if not (lease and lease.id in self.leases and event.rank < lease.generation.size):
            return
        generation = lease.generation
        is_current = generation.roster.members[event.rank].replacement_ticket == event.ticket
        if is_current and generation.node_of(event.rank) != self._context.node:
            self.end(generation, event.rank, Cause.DIED, f"has died, as rank {lease.rank} has seen")

    def lose(self, generation: Generation, node: str) -> None:
        generation.lost.add(node)
        problem = "is cut off: its node has stopped answering"
        # A decision that comes first in the job's queue may have replaced some of them.
        errors = (
            (rank, generation.blame(PeerLost, Cause.NODE_LOST, rank, problem))
            for rank in generation.living(node)
            if node in generation.lost and generation.node_of(rank) == node
        )
        self._context.work.add(generation.id, self.depart_all(generation, errors))

    def depart_all(
        self, generation: Generation, errors: Iterable[tuple[int, Error]]
    ) -> Steps[None]:
        """Records the departures of ranks that have no lease on this node."""
        for rank, error in errors:
            if rank not in generation.gone and rank not in generation.leases:
                yield from self.record_departure(generation, rank, error)
            yield

    def end(self, generation: Generation, rank: int, cause: Cause, problem: str) -> None:
        self.depart(generation, rank, generation.blame(PeerLost, cause, rank, problem))

    def depart(self, generation: Generation, rank: int, error: Error) -> None:
        if rank not in generation.gone:
            self._context.work.add(generation.id, self.record_departure(generation, rank, error))

    def record_departure(self, generation: Generation, rank: int, error: Error) -> Steps[None]:
        """Tells other nodes at once. Returns the work of closing channels and telling ranks."""
        generation.gone[rank] = error
        here, source = self._context.node, generation.node_of(rank)
        cause = generation.departure_cause(rank)
        self._context.emit(generation.announcement("rank_gone", rank, str(error), cause=cause))
        if source == here and cause != Cause.LEFT:
            job = generation.roster.job
            self._context.log("warning", "rank lost", job=job, rank=rank, reason=str(error))
        recipients = self._stop_awaiting(generation, rank)
        if lease := generation.leases.pop(rank, None):
            self._free(lease)
        if here == generation.root != source and cause == Cause.LEFT:
            self._relay_later(generation, rank)
        elif here in (source, generation.root):
            recipients.update(generation.needed())
            recipients.discard(source)
        if cause == Cause.NODE_LOST:
            # In case it still receives: that node must learn that it is out of the job.
            generation.lost.add(source)
            recipients.add(source)
        gone = generation.departure(rank)
        for node in sorted(recipients - {here}):
            self._links.send(node, gone)
        self._context.work.spend(len(recipients) * ITEMS_PER_STEP)
        self._end_if_empty(generation)
        for handler in self.gone_handlers:
            handler(generation, rank)
        # The survivors come first, since they may be waiting for this rank.
        leases = [*generation.leases.values(), *filter(None, [lease])]
        return self._close_channels(generation, leases, RankGone(rank, error, gone.ticket))

    def _close_channels(
        self, generation: Generation, leases: list[Lease], gone: RankGone
    ) -> Steps[None]:
        for lease in leases:
            yield from self._pairing.on_rank_gone(lease, gone.rank, gone.fault)
            if lease.caller:
                self._context.emit(SendNotice(lease.caller.session, gone))
            yield
        for handler in self.departure_handlers:
            handler(generation)

    def _relay_later(self, generation: Generation, rank: int) -> None:
        """Delays the root's relay of a clean leave, since most nodes soon have no rank to tell.

        Relaying at once would cost the root a message for each rank and node when a job ends. Nodes
        that have channels with the rank hear from the rank's node.
        """
        if not generation.unrelayed:
            delay = _RELAY_SECONDS_PER_NODE * len(generation.targets)
            self._context.after(
                delay, lambda: self._context.work.add(generation.id, self._relay(generation))
            )
        generation.unrelayed.append(rank)

    def _relay(self, generation: Generation) -> Steps[None]:
        ranks, generation.unrelayed = generation.unrelayed, []
        for node in generation.needed():
            for chunk in chunks(ranks, _RELAYED_PER_STEP):
                for rank in chunk:
                    if node not in (self._context.node, generation.node_of(rank)):
                        self._links.send(node, generation.departure(rank))
                yield

    def _free(self, lease: Lease) -> None:
        del self.leases[lease.id]
        self._context.stop(lease.expiry)
        for address in lease.listening:
            self._listeners.release(address, lease)

    def _end_if_empty(self, generation: Generation) -> None:
        """Ends a generation with no rank left here. Its root waits for the ranks elsewhere too."""
        if generation.id not in self.running or generation.has_living(self._context.node):
            return
        self._context.stop(generation.timer)
        if generation.root != self._context.node or len(generation.gone) == generation.size:
            self._end_generation(generation)
        else:
            generation.timer = self._context.after(
                _REMOTE_CHECK_SECONDS, lambda: self._check_remote_ranks(generation)
            )

    def _check_remote_ranks(self, generation: Generation) -> None:
        linked = [
            n for n in generation.targets if self._links.is_up(n) and generation.has_living(n)
        ]
        if not linked:
            self._end_generation(generation)
            return
        # A node that has restarted may not know that it has departures to report.
        for node in linked:
            self._links.send(node, Running(*generation.stamp))
        self._end_if_empty(generation)

    def _end_generation(self, generation: Generation) -> None:
        self._context.log("info", "job ended", job=generation.roster.job, generation=generation.id)
        self.ended[generation.id] = self.running.pop(generation.id)
        generation.timer = self._context.after(_REMEMBERED_SECONDS, lambda: self.forget(generation))
        if len(self.ended) > _MAX_REMEMBERED:
            # Generations that ended cleanly are forgotten first, since they need no diagnosis.
            self.forget(min(self.ended.values(), key=lambda ended: bool(ended.last_activity)))

    def forget(self, generation: Generation) -> None:
        self._context.stop(generation.timer)
        del self.ended[generation.id]
