"""Sends a generation's state again after a link has broken or a daemon has restarted."""

from ranklink.errors import Cause
from ranklinkd.core.context import Context
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.network.links import Links
from ranklinkd.core.pairing.ends import Pairing
from ranklinkd.core.records.messages import ChannelMessage, Formed, Gone, Missed, Running
from ranklinkd.core.records.values import Target
from ranklinkd.core.state.tables import Generation, State
from ranklinkd.core.work import Steps


class Reconciler:
    def __init__(self, context: Context, links: Links, jobs: Jobs, pairing: Pairing) -> None:
        self._context = context
        self._links = links
        self._jobs = jobs
        self._pairing = pairing
        self._asked: set[tuple[str, str]] = set()
        """The rosters that this node has asked for, by node and generation."""

    def find(self, node: str, generation_id: str) -> Generation | None:
        """If the generation is unknown, asks the node for it."""
        generation = self._jobs.known(generation_id)
        if generation is None and (node, generation_id) not in self._asked:
            self._asked.add((node, generation_id))
            self._links.send(node, Missed(generation_id, None))
        return generation

    def on_formed(self, node: str, formed: Formed) -> None:
        self._asked.discard((node, formed.roster.generation))
        is_new = self._jobs.known(formed.roster.generation) is None
        generation = self._jobs.on_formed(formed)
        # A roster that is not from its root was relayed, and news may have overtaken it. Or it
        # follows a restart, which lost the other nodes' state.
        if is_new and node != generation.root:
            self.catch_up(generation)

    def send_roster(self, node: str, formed: Formed) -> None:
        """With the departures, which the node has ignored if they came first."""
        self._links.send(node, formed)
        if generation := self._jobs.known(formed.roster.generation):
            self._resend_gone(generation, node)

    def catch_up(self, generation: Generation) -> None:
        """Tells the generation's nodes that this one has it, so that they resend departures."""

        def ask() -> Steps[None]:
            for node in generation.needed():
                if node != self._context.node:
                    self._links.send(node, Running(*generation.stamp))
                yield

        self._context.work.add(generation.id, ask())

    def on_running(self, node: str, message: Running) -> None:
        if (generation := self.find(node, message.generation)) and node in generation.targets:
            generation.contacts.add(node)
            self._resend_gone(generation, node)

    def on_gone(self, node: str, message: Gone) -> None:
        generation, rank = self._jobs.known(message.generation), message.rank
        if generation is None or rank >= generation.size or node in generation.lost:
            return
        members, error = generation.roster.members, message.error
        if members[rank].replacement_ticket != message.ticket or rank in generation.absent:
            return
        is_loss = error.cause == Cause.NODE_LOST and error.ranks == [rank]
        is_outdated = message.round < generation.decision.round and all(
            members[each].since > message.round for each in generation.living(node)
        )
        if is_loss and is_outdated:
            # A node that was cut off, and then left out, thinks that all the others were.
            return
        if is_loss and generation.node_of(rank) == self._context.node:
            # That node considers this one lost, so nothing more will come from it.
            self._jobs.lose(generation, node)
        elif rank not in generation.leases or (error.cause, error.ranks) == (
            Cause.EXCLUDED,
            [rank],
        ):
            self._jobs.depart(generation, rank, error)

    def on_channel_message(self, node: str, message: ChannelMessage) -> None:
        key, sender = message.key, message.rank
        generation = self.find(node, key.generation)
        if generation is None:
            return
        is_valid = key.lower < key.higher < generation.size and sender in (key.lower, key.higher)
        if not is_valid or generation.node_of(sender) != node:
            self._context.log("warning", "a node spoke for a rank that is not its own", node=node)
            return
        generation.contacts.add(node)
        rank = key.other(sender)
        if gone := [each for each in (sender, rank) if each in generation.gone]:
            self._send_gone(generation, node, gone)
        elif rank in generation.returning:
            generation.returning[rank].missed.add(node)
        elif rank in generation.leases:
            self._pairing.on_message(generation.leases[rank], message)

    def on_missed(self, node: str, message: Missed) -> None:
        generation = self._jobs.known(message.generation)
        if generation is None or node not in generation.targets:
            return
        if message.rank is None:
            self.send_roster(node, Formed(generation.roster, generation.owner))
        if message.rank is None or message.rank in generation.ranks_by_node[node]:
            self._resend(generation, node, self._ends(generation, node, message.rank))

    def on_link_up(self, node: str) -> None:
        self._asked = {asked for asked in self._asked if asked[0] != node}
        for generation in self._jobs.ended.values():
            if node in generation.contacts:
                self._resend_gone(generation, node)
        for generation in self._jobs.running.values():
            if node in generation.targets:
                self._links.send(node, Running(*generation.stamp))
                self._forget_wants(generation, node)
                self._resend(generation, node, self._ends(generation, node, None))

    def _forget_wants(self, generation: Generation, node: str) -> None:
        """An Unwant may have been lost. The node is about to repeat the Wants that still hold."""
        for lease in generation.leases.values():
            if lease.wants:
                steps = self._pairing.forget_wants(lease, lambda r: generation.node_of(r) == node)
                self._context.work.add(generation.id, steps)

    def _resend(self, generation: Generation, node: str, steps: Steps[None]) -> None:
        """Runs the steps until the link breaks, since the next link starts them again."""
        connection = self._links.connection(node)

        def while_linked() -> Steps[None]:
            while self._links.connection(node) == connection and next(steps, True) is None:
                yield

        self._context.work.add(generation.id, while_linked())

    def _resend_gone(self, generation: Generation, node: str) -> None:
        if generation.gone:
            self._resend(generation, node, self._departures(generation, node))

    def _departures(self, generation: Generation, node: str) -> Steps[None]:
        here, gone = self._context.node, list(generation.gone)
        # The node's own ranks come first: if it is out of the job, it must ignore the rest.
        for is_theirs in (True, False):
            for rank in gone:
                source = generation.node_of(rank)
                if (source == node) == is_theirs and (
                    is_theirs or here in (source, generation.root)
                ):
                    self._send_gone(generation, node, [rank])
                yield

    def _send_gone(self, generation: Generation, node: str, ranks: list[int]) -> None:
        for rank in ranks:
            self._links.send(node, generation.departure(rank))

    def _ends(self, generation: Generation, node: str, rank: int | None) -> Steps[None]:
        """Resends the channel ends that lead to a node, or to one of its ranks."""
        for lease in list(generation.leases.values()):
            for end in lease.ends() if rank is None else lease.ends_to(rank):
                if end.state is not State.CLOSED and generation.node_of(end.peer) == node:
                    self._pairing.resend(end)
                yield
            yield

    def _needing(self, node: str | None) -> list[Generation]:
        return [g for g in self._jobs.running.values() if node and g.needs(node)]

    def wants(self, target: Target) -> bool:
        return any(g.targets[target.node or ""] == target for g in self._needing(target.node))

    def on_link_down(self, node: str) -> None:
        for generation in self._needing(node):
            self._links.dial(generation.targets[node])

    def on_node_lost(self, target: Target) -> None:
        node = target.node or ""
        if generations := [g for g in self._needing(node) if g.targets[node] == target]:
            self._context.announce_node("node_lost", node, f"node {node} has stopped answering")
        for generation in generations:
            self._jobs.lose(generation, node)
