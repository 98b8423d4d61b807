"""One CreateChannels call: a batch of ends that succeeds whole, or is undone."""

from dataclasses import dataclass, field, replace
from itertools import islice

from ranklink.errors import Cause, Error, Timeout
from ranklinkd.core.channels.reuse import Resolved, find_or_add
from ranklinkd.core.channels.syncs import Syncs
from ranklinkd.core.context import Context
from ranklinkd.core.diagnosis.diagnoser import Diagnoser
from ranklinkd.core.membership.quotas import Quotas
from ranklinkd.core.network.links import Links
from ranklinkd.core.pairing.ends import Pairing
from ranklinkd.core.records.reports import Created
from ranklinkd.core.records.values import ChannelSpec
from ranklinkd.core.state.regions import Growth
from ranklinkd.core.state.tables import End, Lease, State
from ranklinkd.core.wording import MAX_RANKS
from ranklinkd.core.work import Steps, chunks

# Adding an end to the tables, or reporting it, costs a fraction of opening it.
_ENDS_PER_STEP = 8


@dataclass(eq=False, repr=False)
class Creation:
    _call: int
    _lease: Lease
    _context: Context
    _links: Links
    _pairing: Pairing
    _syncs: Syncs
    _diagnoser: Diagnoser
    _quotas: Quotas
    _items: list[tuple[End, ChannelSpec]] = field(default_factory=list)
    _unready: dict[End, None] = field(default_factory=dict)
    _deadline: float = 0.0
    _brief: bool = False
    _is_adding: bool = True
    _is_undone: bool = False

    def start(self, batch: list[Resolved], deadline: float, *, brief: bool) -> Steps[None]:
        self._deadline, self._brief = deadline, brief
        self._lease.timed_out_create = None
        made = []
        for chunk in chunks(batch, _ENDS_PER_STEP):
            for item in chunk:
                end, is_new = find_or_add(self._lease, item, self._context.now)
                if is_new:
                    made.append(end)
                    self._context.work.spend(len(item.spec.memory))
                end.waiters[self] = None
                if end.state is not State.READY:
                    self._unready[end] = None
                self._items.append((end, item.spec))
            yield
        self._is_adding = False
        self._check_ready()
        if self._unready and not self._is_undone:
            timeout = deadline - self._context.now
            self._context.defer(self._call, timeout, self._time_out, self._undo)
        for end in made:
            if self._is_undone and end.waiters.keys() == {self} and not end.key.automatic:
                # A later call must not find an end that was never opened.
                self._pairing.destroy(end)
            elif end.state is State.WAITING:
                self._pairing.open(end)
            yield

    def on_ready(self, end: End) -> None:
        del self._unready[end]
        self._check_ready()

    def on_failed(self, end: End, error: Error) -> None:
        if not self._is_undone:
            self._fail(error)

    def _check_ready(self) -> None:
        if not (self._unready or self._is_adding or self._is_undone):
            self._context.work.add(self._lease.generation.id, self._succeed())

    # Reused channels get their regions only now, so that a failed batch leaves them as they were.
    def _succeed(self) -> Steps[None]:
        generation, growth = self._lease.generation, Growth("create_channel")
        try:
            # Other calls may have published on these ends since the batch was checked.
            for chunk in chunks(self._items):
                for end, spec in chunk:
                    if spec.memory:
                        yield from growth.check(end, end.local, spec.memory)
                yield
            if self._is_undone or self._call not in self._context.open_calls:
                self._undo()
                return
            with self._quotas.reserve(
                "create_channel", self._lease, channels=0, regions=growth.total
            ):
                created, nodes = yield from self._claim()
        except Error as error:
            self._fail(error.with_traceback(None))
        else:
            self._syncs.reply(self._call, created, generation, nodes, self._deadline)

    def _claim(self) -> Steps[tuple[list[Created], set[str]]]:
        """Returns the answer, and the nodes that have been told of new regions."""
        created, nodes = [], set()
        for chunk in chunks(self._items, _ENDS_PER_STEP):
            for end, spec in chunk:
                if spec.memory and (yield from self._pairing.publish(end, spec.memory)):
                    nodes.add(self._lease.generation.node_of(end.peer))
                end.waiters.pop(self, None)
                created.append(
                    Created(end.brief() if self._brief else end.report(), end.is_claimed)
                )
                end.is_claimed = True
            yield
        return created, nodes

    def _undo(self, reason: Error | None = None) -> None:
        if not self._is_undone:
            self._is_undone = True
            self._context.work.add(self._lease.generation.id, self._destroy_unclaimed(reason))

    def _destroy_unclaimed(self, reason: Error | None) -> Steps[None]:
        for end, _ in self._items:
            end.waiters.pop(self, None)
            if not (end.is_claimed or end.waiters or end.key.automatic):
                self._pairing.destroy(end, reason)
            yield

    def _fail(self, error: Error) -> None:
        self._undo(error)
        self._context.reply(self._call, error)

    def _time_out(self) -> None:
        if not self._unready:
            # Every end is ready, and the answer is waiting for its turn.
            return
        end, now = next(iter(self._unready)), self._context.now
        lease, generation = end.lease, end.lease.generation
        peers = tuple(islice(dict.fromkeys(end.peer for end in self._unready), MAX_RANKS))
        wait = replace(end.wait(now), peers=peers)
        lease.timed_out_create = wait, now
        failure = end.connect_error
        if not self._links.is_up(generation.node_of(end.peer)):
            failure = self._links.dial_error(generation.target_of(end.peer))
        if failure:
            problem = f"is out of reach, so channel {end.key.name!r} is not ready: {failure}"
            self._fail(generation.blame(type(failure), failure.cause, end.peer, problem))
            return
        problem = f"has not asked for this channel ({wait.detail})"
        if exchange := end.open_exchange:
            problem = (
                f"has not made its {exchange.driver.exchanges} for this channel ({wait.detail})"
            )
        error = generation.blame(Timeout, Cause.NOT_CALLING, end.peer, problem)
        error.ranks = list(peers)
        self._undo(error)
        if end.key.automatic:
            self._context.reply(self._call, error)
        else:
            self._diagnoser.explain(self._call, lease, wait, error)
