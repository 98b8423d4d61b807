"""Sends a new roster down a tree of its nodes, so that no node sends it more than a few times.

A sender cuts its list of nodes into branches, and hands each to the branch's first node. That node
does the same with the rest, and then answers with the nodes that were not reached. If a branch's
link fails first, the sender cuts the rest of that branch up itself. The root, which every node has
reached, serves the nodes that no relay could, and those of the first release.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count, pairwise

from ranklinkd.core.context import Context, Timer
from ranklinkd.core.membership.reconciliation import Reconciler
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.messages import Formed, Relayed
from ranklinkd.core.records.values import Target
from ranklinkd.core.state.roster_index import index
from ranklinkd.core.work import Steps, chunks, finish

# The largest job is then five levels deep, and a job of up to 17 nodes needs no relay.
FAN_OUT = 16
# How long a branch waits for its link, as a fraction of node_timeout.
_LINK_PATIENCE = 0.3


@dataclass(eq=False, slots=True)
class _Order:
    """A roster that this node has to pass on."""

    formed: Formed
    parent: str | None
    """Who waits for the answer. None at the root."""
    open_branches: int = 0
    unreached: list[int] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class _Branch:
    order: _Order
    sites: Sequence[int]
    is_sent: bool = False
    timer: Timer | None = None


class Relaying:
    def __init__(self, context: Context, links: Links, reconciler: Reconciler) -> None:
        self._context = context
        self._links = links
        self._reconciler = reconciler
        self._numbers = count(1)
        self._branches: dict[str, dict[int, _Branch]] = {}
        """Those that have not answered, by their first node and their number."""

    def start(self, formed: Formed) -> Steps[None]:
        """At the root, which has the generation already."""
        sites, relays, direct = formed.roster.sites, [], []
        for numbers in chunks(range(len(sites))):
            for number in numbers:
                if self._links.lacks_relaying(node := sites[number].node):
                    direct.append(number)
                elif node != self._context.node:
                    relays.append(number)
            yield
        self._split(_Order(formed, None), relays)
        yield from self._serve(formed, direct)

    def on_formed(self, node: str, formed: Formed) -> None:
        if formed.branch:
            self._split(order := _Order(formed, node), formed.relay_to)
            self._answer_if_done(order)

    def on_relayed(self, node: str, message: Relayed) -> None:
        if branch := self._take(node, message.branch):
            self._close(branch, message.unreached)

    def on_link_up(self, node: str) -> None:
        for number, branch in list(self._branches.get(node, {}).items()):
            if branch.is_sent:
                self._fail(node, number)
            else:
                self._send(node, number, branch)

    def on_link_down(self, node: str) -> None:
        for number in list(self._branches.get(node, ())):
            self._fail(node, number)

    def on_dial_failed(self, target: Target) -> None:
        if target.node and not self._links.is_up(target.node):
            self.on_link_down(target.node)

    def _split(self, order: _Order, sites: Sequence[int]) -> None:
        cuts = sorted({len(sites) * n // FAN_OUT for n in range(FAN_OUT + 1)})
        branches = [_Branch(order, sites[start:end]) for start, end in pairwise(cuts)]
        order.open_branches += len(branches)
        for branch in branches:
            self._open(branch)

    def _open(self, branch: _Branch) -> None:
        order, roster = branch.order, branch.order.formed.roster
        if order.parent is None and len(branch.sites) == 1:
            # This needs no answer: a node whose link breaks hears of the job on the next one.
            self._close(branch, branch.sites)
            return
        node, number = roster.sites[branch.sites[0]].node, next(self._numbers)
        self._branches.setdefault(node, {})[number] = branch
        if self._links.is_up(node):
            self._send(node, number, branch)
        else:
            patience = _LINK_PATIENCE * self._context.config.node_timeout
            branch.timer = self._context.after(patience, lambda: self._fail(node, number))
            self._links.dial(finish(index(roster)).targets[node])

    def _send(self, node: str, number: int, branch: _Branch) -> None:
        self._context.stop(branch.timer)
        if self._links.lacks_relaying(node):
            self._fail(node, number)
        else:
            # From here the link's pings bound the wait, however long a large roster takes.
            branch.is_sent, below = True, tuple(branch.sites[1:])
            formed = replace(branch.order.formed, branch=number, relay_to=below)
            self._reconciler.send_roster(node, formed)

    def _take(self, node: str, number: int) -> _Branch | None:
        if branch := self._branches.get(node, {}).pop(number, None):
            self._context.stop(branch.timer)
            if not self._branches[node]:
                del self._branches[node]
        return branch

    def _fail(self, node: str, number: int) -> None:
        if branch := self._take(node, number):
            self._split(branch.order, branch.sites[1:])
            self._close(branch, branch.sites[:1])

    def _close(self, branch: _Branch, unreached: Sequence[int]) -> None:
        order = branch.order
        order.open_branches -= 1
        if order.parent:
            order.unreached += unreached
            self._answer_if_done(order)
        elif unreached:
            generation = order.formed.roster.generation
            self._context.work.add(generation, self._serve(order.formed, unreached))

    def _answer_if_done(self, order: _Order) -> None:
        if order.parent and not order.open_branches:
            formed, parent, order.parent = order.formed, order.parent, None
            answer = Relayed(formed.roster.generation, formed.branch, tuple(order.unreached))
            self._links.send(parent, answer)

    def _serve(self, formed: Formed, sites: Sequence[int]) -> Steps[None]:
        for number in sites:
            self._reconciler.send_roster(formed.roster.sites[number].node, formed)
            yield
