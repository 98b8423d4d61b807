"""Runs each job's rounds, so that all its survivors get the same decisions in the same order.

The coordinator is the node of the lowest living rank. It decides once every node with a living rank
has sent it a ballot, and tells them all. If it is lost half-way, the next coordinator polls the
same nodes. One that has the decision answers with it, and the new coordinator adopts it too. A node
adopts a decision only from its own coordinator, so none can slip in after a ballot.

No daemon stores a decision. The ranks keep the last one in their roster, which Restore brings back.
Everything here runs in the job's queue of work, so that nothing comes between a decision's steps.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ranklinkd.core.context import Context
from ranklinkd.core.diagnosis.diagnoser import Diagnoser
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.membership.reconciliation import Reconciler
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.events import CastVote
from ranklinkd.core.records.messages import (
    Awaited,
    Ballot,
    Decided,
    Formed,
    Found,
    Missed,
    Poll,
    Running,
)
from ranklinkd.core.records.values import JobKey, Roster, Target
from ranklinkd.core.recovery.adoption import Adoption
from ranklinkd.core.recovery.coordinator import Coordinator
from ranklinkd.core.recovery.voting import Voting
from ranklinkd.core.state.rounds import Round
from ranklinkd.core.state.tables import Generation
from ranklinkd.core.work import Steps

# While a round is open, its links are checked this often, and replacements are sought.
_CHECK_SECONDS = 0.2


class Rounds:
    def __init__(
        self,
        context: Context,
        links: Links,
        jobs: Jobs,
        reconciler: Reconciler,
        diagnoser: Diagnoser,
    ) -> None:
        self._context = context
        self._links = links
        self._jobs = jobs
        self._reconciler = reconciler
        self._voting = Voting(context, links, diagnoser, self._schedule)
        self._coordinator = Coordinator(context, links, jobs)
        self._adoption = Adoption(context, jobs)
        jobs.departure_handlers.append(self._on_departure)

    def vote(self, call: int, command: CastVote) -> None:
        lease, deadline = self._jobs.lease(command.lease), self._context.now + command.timeout
        steps = _as_steps(partial(self._voting.cast, call, lease, command, deadline))
        self._context.serve(call, lease.generation.id, steps)

    def _on_departure(self, generation: Generation) -> None:
        if generation.round.sent or generation.round.ballots:
            self._schedule(generation)

    def forget_node(self, node: str) -> None:
        for generation in self._jobs.running.values():
            self._start_over_with(node, generation)

    def on_missed(self, node: str, message: Missed) -> None:
        if message.rank is None and (generation := self._jobs.running.get(message.generation)):
            self._start_over_with(node, generation)

    def _start_over_with(self, node: str, generation: Generation) -> None:
        """The node may have lost messages, or have restarted."""
        round_ = generation.round
        for table in (round_.ballots, round_.polled, round_.early, round_.candidates):
            table.pop(node, None)
        if round_.sent and round_.sent[0] == node:
            round_.sent, round_.is_polled = None, True
        if round_.is_polled or round_.ballots:
            self._schedule(generation)

    def on_replacement(self, job: JobKey) -> None:
        for generation in self._jobs.running.values():
            if generation.round.has_sought and generation.job == job:
                generation.round.has_sought = False
                self._schedule(generation)

    def wants(self, target: Target) -> bool:
        """A job's first root may come back with a replacement, after it was lost."""
        running = self._jobs.running.values()
        return any(g.round.timer and g.targets[g.roster.root] == target for g in running)

    # Messages.

    def on_message(self, node: str, message: Poll | Ballot | Decided) -> None:
        if not (generation := self._reconciler.find(node, message.generation)):
            return
        if isinstance(message, Decided):
            steps = self._on_decided(node, generation, message)
        else:
            steps = _as_steps(partial(self._on_message, node, generation, message))
        self._context.work.add(generation.id, steps)

    def on_awaited(self, message: Awaited) -> None:
        if generation := self._jobs.running.get(message.generation):
            self._voting.on_awaited(generation, message)

    def on_found(self, node: str, message: Found) -> None:
        generation = self._jobs.running.get(message.generation)
        if generation and generation.round.candidates.get(node, ()) != message.candidates:
            generation.round.candidates[node] = message.candidates
            self._schedule(generation)

    def on_running(self, node: str, message: Running) -> None:
        generation = self._jobs.known(message.generation)
        if generation and (message.round or generation.decision.round):
            steps = _as_steps(partial(self._compare, node, generation, message))
            self._context.work.add(generation.id, steps)

    def on_formed(self, node: str, formed: Formed) -> None:
        generation = self._jobs.known(formed.roster.generation)
        if generation and formed.roster.decision.round and generation.roster is not formed.roster:
            self._context.work.add(generation.id, self._consider(node, generation, formed.roster))

    def _on_message(self, node: str, generation: Generation, message: Poll | Ballot) -> None:
        round_ = generation.round
        if not self._compare(node, generation, message):
            if message.round >= generation.decision.round:
                round_.early[node] = message
            return
        if node in generation.lost:
            return
        if isinstance(message, Ballot):
            round_.ballots[node] = message
        else:
            round_.sent, round_.is_polled = None, True
        for gone in message.departures:
            self._reconciler.on_gone(node, gone)
        self._schedule(generation)

    def _compare(self, node: str, generation: Generation, message: Poll | Ballot | Running) -> bool:
        """Whether the node has the same last decision. If not, the one that lacks it is told."""
        if (message.generation, message.round, message.decision) == generation.stamp:
            return True
        if message.round > generation.decision.round:
            self._links.send(node, Poll(*generation.stamp))
        else:
            self._tell(node, generation, generation.roster, message.round)
        return False

    def _tell(self, node: str, generation: Generation, roster: Roster, its_round: int) -> None:
        if roster.decision.round == its_round + 1 and not roster.decision.replaced:
            self._links.send(node, Decided(generation.id, roster.decision))
        else:
            self._links.send(node, Formed(roster, generation.owner))

    def _on_decided(self, node: str, generation: Generation, message: Decided) -> Steps[None]:
        mine, theirs = generation.decision, message.decision
        if theirs.round == mine.round + 1:
            yield from self._consider(node, generation, replace(generation.roster, decision=theirs))
        elif theirs.round >= mine.round and theirs.id != mine.id:
            self._links.send(node, Poll(*generation.stamp))

    def _consider(self, node: str, generation: Generation, roster: Roster) -> Steps[None]:
        mine, theirs = generation.decision, roster.decision
        if theirs.id == mine.id or theirs.round < mine.round:
            return
        # Two decisions share a round if one reached only ranks that were then lost.
        is_newer, is_member = theirs.round > mine.round, generation.has_living(node)
        coordinator = generation.coordinator
        if not self._adoption.keeps_a_rank_here(generation, roster):
            is_trusted = is_newer or is_member
        elif coordinator == self._context.node:
            is_trusted = is_newer and is_member
        else:
            is_trusted = node == coordinator
        if is_trusted:
            yield from self.adopt(generation, roster, source=node)

    # Progress.

    def _schedule(self, generation: Generation) -> None:
        if not generation.round.is_scheduled:
            generation.round.is_scheduled = True
            self._context.work.add(generation.id, self._advance(generation))

    def _advance(self, generation: Generation) -> Steps[None]:
        round_ = generation.round
        round_.is_scheduled = False
        self._voting.send_ballot(generation)
        if needed := self._needed(generation):
            for node in needed:
                self._jobs.keep_link(generation, node)
            check = partial(self._check_links, generation)
            round_.timer = round_.timer or self._context.after(_CHECK_SECONDS, check)
        if generation.coordinator == self._context.node and (
            roster := (yield from self._coordinator.decide(generation))
        ):
            yield from self.adopt(generation, roster)

    def _needed(self, generation: Generation) -> list[str]:
        """The nodes that this one waits for. None unless some rank waits for the round."""
        round_, coordinator = generation.round, generation.coordinator
        if coordinator != self._context.node:
            return [coordinator] if round_.voters else []
        ballots = round_.ballots.items()
        is_open = any(ballot.votes and generation.has_living(node) for node, ballot in ballots)
        return list(filter(generation.has_living, generation.targets)) if is_open else []

    def _check_links(self, generation: Generation) -> None:
        """A node whose daemon stays down counts as cut off, or it would hold the round up."""
        round_ = generation.round
        round_.timer, round_.has_sought = None, False
        if not (needed := self._needed(generation)):
            round_.candidates.clear()
        down = [node for node in needed if not self._links.is_up(node)]
        round_.unlinked = {node: round_.unlinked.get(node, 0) + 1 for node in down}
        for node, checks in round_.unlinked.items():
            if checks * _CHECK_SECONDS > self._context.config.node_timeout:
                self._jobs.lose(generation, node)
        self._schedule(generation)

    def adopt(self, generation: Generation, roster: Roster, source: str = "") -> Steps[None]:
        """`source` is the node that sent the decision, if one did."""
        here, coordinator = self._context.node, generation.coordinator
        told = {coordinator} if coordinator else set()
        if coordinator == here:
            told.update(filter(generation.has_living, generation.targets), [generation.root])
            told.update(roster.site_of(rank).node for rank in roster.decision.replaced)
        # The decision goes out ahead of the departures that it causes.
        for node in sorted(told - {here, source}):
            self._tell(node, generation, roster, generation.decision.round)
            yield
        replaced = yield from self._adoption.remove_ranks(generation, roster)
        decided, generation.round = generation.round, Round()
        self._context.stop(decided.timer)
        self._adoption.install(generation, roster, replaced)
        self._voting.answer(generation, decided)
        for node in sorted({generation.node_of(rank) for rank in replaced} & told):
            self._jobs.keep_link(generation, node)
        for node, message in decided.early.items():
            self._on_message(node, generation, message)


def _as_steps(action: Callable[[], object]) -> Steps[None]:
    action()
    yield from ()
