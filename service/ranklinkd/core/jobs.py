"""Generations and leases: who is in a job, and spreading the news when a rank goes.

A node tells the root and the nodes that it has channels with; the root tells every node.
"""

from ranklink.errors import Cause, Error, InvalidArgument, PeerLost, StaleHandle
from ranklinkd.core.context import Context
from ranklinkd.core.effects import RankGone, Tell
from ranklinkd.core.events import Adopted, Leave
from ranklinkd.core.joining import Joiner, Joining
from ranklinkd.core.links import Links
from ranklinkd.core.listeners import Listeners
from ranklinkd.core.messages import ChannelMessage, Formed, Gone, Missed
from ranklinkd.core.model import Generation, Lease
from ranklinkd.core.pairing import Pairing
from ranklinkd.core.reports import Joined
from ranklinkd.core.values import Target

_LEASE_BYTES = 16
# An ended generation is remembered, to tell late messages what became of its ranks.
_REMEMBERED_SECONDS = 600.0
_MOST_REMEMBERED = 128
_ORPHAN_CHECK_SECONDS = 60.0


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
        self._ended: dict[str, Generation] = {}
        self._leases: dict[str, Lease] = {}
        self.by_session: dict[int, Lease] = {}

    def lease(self, lease_id: str) -> Lease:
        if lease := self._leases.get(lease_id):
            return lease
        raise StaleHandle(
            "this node has no such lease: the rank has left, or stopped renewing; join again"
        )

    def _known(self, generation_id: str) -> Generation | None:
        return self.running.get(generation_id) or self._ended.get(generation_id)

    def on_formed(self, formed: Formed) -> None:
        roster, here = formed.roster, self._context.node
        if self._known(roster.generation):
            return
        generation = self.running[roster.generation] = Generation(roster, formed.owner)
        generation.contacts.update(generation.targets if roster.root == here else [roster.root])
        self._context.log(
            "info", "job formed", job=roster.job, generation=generation.id, ranks=generation.size
        )
        absent = []
        for rank in generation.living(here):
            if joiner := self._joining.joiners.pop(roster.members[rank].ticket, None):
                self._grant(generation, joiner)
            else:
                absent.append(rank)
        for rank in absent:
            error = generation.blame(PeerLost, Cause.LEFT, rank, "gave up as the job formed")
            self._depart(generation, rank, error)
        self._dial_contacts(generation)
        self._review(generation)

    def formed_with(self, rank: int, ticket: str) -> Formed | None:
        """The generation that a join is part of already, if its answer was lost."""
        for generation in self.running.values():
            if rank < generation.size and generation.roster.members[rank].ticket == ticket:
                return Formed(generation.roster, generation.owner)
        return None

    def _grant(self, generation: Generation, joiner: Joiner) -> None:
        request = joiner.request
        lease_id = self._context.new_id(_LEASE_BYTES)
        lease = Lease(lease_id, generation, request.rank, request.caller, request.lease_ttl)
        self._leases[lease.id] = generation.leases[lease.rank] = lease
        if lease.caller:
            self.by_session[lease.caller.session] = lease
        self._context.reply(joiner.call, Joined(lease.id, self.renew(lease), generation.roster))

    def renew(self, lease: Lease) -> float:
        """Returns how long the lease now lasts, or 0 if it lasts as long as its process."""
        self._context.stop(lease.expiry)
        if lease.caller:
            return 0.0
        deed = f"did not renew its lease within {lease.ttl:g} s"
        lease.expiry = self._context.after(lease.ttl, lambda: self._end(lease, Cause.DIED, deed))
        return lease.ttl

    def unattached(self, lease_id: str) -> Lease:
        lease = self.lease(lease_id)
        if lease.caller:
            raise InvalidArgument("attach: the lease is attached already; expected one that is not")
        return lease

    def on_adopted(self, event: Adopted) -> None:
        lease = self.by_session[event.caller.session] = self.unattached(event.lease)
        lease.caller = event.caller
        self.renew(lease)
        for rank, error in lease.generation.gone.items():
            self._context.emit(Tell(event.caller.session, RankGone(rank, error)))

    def leave(self, command: Leave) -> None:
        lease = self._leases.get(command.lease)
        if lease and command.error:
            self._depart(lease.generation, lease.rank, command.error)
        elif lease:
            self._end(lease, Cause.LEFT, "has left the job")

    def on_detached(self, session: int) -> None:
        if lease := self.by_session.get(session):
            self._end(lease, Cause.DIED, "has died")

    def _end(self, lease: Lease, cause: Cause, deed: str) -> None:
        error = lease.generation.blame(PeerLost, cause, lease.rank, deed)
        self._depart(lease.generation, lease.rank, error)

    def _depart(self, generation: Generation, rank: int, error: Error) -> None:
        if rank in generation.gone:
            return
        generation.gone[rank] = error
        here = self._context.node
        if lease := generation.leases.pop(rank, None):
            self._free(lease, error)
        for other in generation.leases.values():
            self._pairing.on_rank_gone(other, rank, error)
            if other.caller:
                self._context.emit(Tell(other.caller.session, RankGone(rank, error)))
        source = generation.node_of(rank)
        if here in (source, generation.roster.root):
            for node in sorted(generation.contacts - {here, source}):
                if node == generation.roster.root or generation.has_living(node):
                    self._links.send(node, Gone(generation.id, rank, error))
        self._review(generation)

    def _free(self, lease: Lease, error: Error) -> None:
        generation = lease.generation
        self._context.log(
            "debug" if error.cause == Cause.LEFT else "warning",
            "rank gone",
            job=generation.roster.job,
            rank=lease.rank,
            cause=str(error.cause),
            reason=str(error),
        )
        del self._leases[lease.id]
        self._context.stop(lease.expiry)
        for address in lease.listening:
            self._listeners.release(address, lease)
        self._pairing.on_rank_gone(lease, lease.rank, error)
        if lease.caller:
            del self.by_session[lease.caller.session]
            self._context.emit(Tell(lease.caller.session, RankGone(lease.rank, error)))

    def _review(self, generation: Generation) -> None:
        """Ends a generation that has no rank here, unless it is the root of others that do."""
        if generation.id not in self.running or generation.has_living(self._context.node):
            return
        self._context.stop(generation.timer)
        if generation.roster.root != self._context.node or len(generation.gone) == generation.size:
            self._remember(generation)
        else:
            generation.timer = self._context.after(
                _ORPHAN_CHECK_SECONDS, lambda: self._review_orphan(generation)
            )

    def _review_orphan(self, generation: Generation) -> None:
        if any(self._links.is_up(n) and generation.has_living(n) for n in generation.targets):
            self._review(generation)
        else:
            self._remember(generation)

    def _remember(self, generation: Generation) -> None:
        self._context.log("info", "job ended", job=generation.roster.job, generation=generation.id)
        self._ended[generation.id] = self.running.pop(generation.id)
        generation.timer = self._context.after(
            _REMEMBERED_SECONDS, lambda: self._forget(generation)
        )
        if len(self._ended) > _MOST_REMEMBERED:
            self._forget(next(iter(self._ended.values())))

    def _forget(self, generation: Generation) -> None:
        self._context.stop(generation.timer)
        del self._ended[generation.id]

    def on_gone(self, message: Gone) -> None:
        generation = self.running.get(message.generation)
        if generation and message.rank < generation.size and message.rank not in generation.leases:
            self._depart(generation, message.rank, message.error)

    def on_channel_message(self, node: str, message: ChannelMessage) -> None:
        key = message.key
        generation = self._known(key.generation)
        if generation is None:
            self._links.send(node, Missed(key.generation))
            return
        is_sound = key.lower < key.higher < generation.size and message.rank in (
            key.lower,
            key.higher,
        )
        if not is_sound or generation.node_of(message.rank) != node:
            self._context.log("warning", "a node spoke for a rank that is not its own", node=node)
            return
        generation.contacts.add(node)
        rank = key.other(message.rank)
        if error := generation.gone.get(rank):
            self._links.send(node, Gone(generation.id, rank, error))
        elif rank in generation.leases and message.rank not in generation.gone:
            self._pairing.on_message(generation.leases[rank], message)

    def on_missed(self, node: str, message: Missed) -> None:
        generation = self._known(message.generation)
        if generation and node in generation.targets:
            self._links.send(node, Formed(generation.roster, generation.owner))
            self._restate(generation, node)

    def restate(self, node: str) -> None:
        for generation in (*self.running.values(), *self._ended.values()):
            if node not in generation.targets:
                continue
            # An Unwant may have been lost. Those that still stand are about to be repeated.
            for lease in generation.leases.values():
                lease.wants = {
                    key: want
                    for key, want in lease.wants.items()
                    if generation.node_of(want.rank) != node
                }
            self._restate(generation, node)

    def _restate(self, generation: Generation, node: str) -> None:
        here = self._context.node
        for rank, error in generation.gone.items():
            if here in (generation.node_of(rank), generation.roster.root):
                self._links.send(node, Gone(generation.id, rank, error))
        for lease in generation.leases.values():
            for peer in generation.ranks_by_node[node]:
                for end in lease.ends_to(peer):
                    self._pairing.restate(end)

    def wants(self, target: Target) -> bool:
        return any(target in self._needed(generation) for generation in self.running.values())

    def on_link_down(self) -> None:
        for generation in self.running.values():
            self._dial_contacts(generation)

    def _dial_contacts(self, generation: Generation) -> None:
        for target in self._needed(generation):
            self._links.dial(target)

    def _needed(self, generation: Generation) -> list[Target]:
        return [
            generation.targets[node]
            for node in sorted(generation.contacts)
            if node == generation.roster.root or generation.has_living(node)
        ]
