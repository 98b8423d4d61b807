"""The root's side of joining: gathers a job's ranks until it has them all."""

from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from itertools import islice

from ranklink.errors import Cause, Error, InvalidArgument, Mismatch, Timeout
from ranklinkd.core.context import Context, Timer
from ranklinkd.core.membership.forming import RosterMaker
from ranklinkd.core.network.links import Links
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.records.activity import JOINING, RankState
from ranklinkd.core.records.messages import Enrol, Formed, Rejected, Withdraw
from ranklinkd.core.records.values import JobKey
from ranklinkd.core.wording import MAX_RANKS, name_ranks
from ranklinkd.core.work import Steps, chunks

# How long a second process with the same rank waits: enough to notice that the first has died.
_DUPLICATE_SECONDS = 2.0


@dataclass(eq=False, slots=True)
class _Entry:
    node: str
    enrol: Enrol
    forming: "_Forming"
    timer: Timer | None = None


@dataclass(slots=True)
class _Forming:
    holders: dict[int, _Entry] = field(default_factory=dict)
    duplicates: list[_Entry] = field(default_factory=list)
    """Joins that asked for a rank that is taken."""
    timed_out: set[int] = field(default_factory=set)


@dataclass(slots=True)
class _Latecomer:
    """A duplicate whose rank's holder, which may be dead already, has gone into a generation."""

    entry: _Entry
    holder: _Entry
    generation: str


class Gathering:
    def __init__(
        self,
        context: Context,
        links: Links,
        listeners: Listeners,
        on_formed: Callable[[Formed], Steps[None]],
    ) -> None:
        self._context = context
        self._links = links
        self._maker = RosterMaker(context, links, listeners)
        self._on_formed = on_formed
        self._forming: dict[JobKey, _Forming] = {}
        self._shards: defaultdict[str, dict[str, _Entry]] = defaultdict(dict)
        self._by_node: dict[str, dict[_Entry, None]] = {}
        self._latecomers: dict[str, _Latecomer] = {}

    @property
    def rank_count(self) -> int:
        return sum(map(len, self._shards.values()))

    def _entries(self, ticket: str) -> dict[str, _Entry]:
        """The table for a ticket. One table of a million would stall the daemon as it grew."""
        return self._shards[ticket[:1]]

    def enrol(self, node: str, enrol: Enrol) -> None:
        entries = self._entries(enrol.ticket)
        if enrol.ticket in entries or enrol.ticket in self._latecomers:
            return
        forming = self._forming.setdefault(enrol.job, _Forming())
        entry = entries[enrol.ticket] = _Entry(node, enrol, forming)
        self._by_node.setdefault(node, {})[entry] = None
        first = next(iter(forming.holders.values()), entry)
        if mismatch := _mismatch(first, entry):
            forming.duplicates.append(entry)
            for refused in (*forming.duplicates, *forming.holders.values()):
                self._reject(refused, mismatch)
        elif enrol.rank in forming.holders:
            forming.duplicates.append(entry)
            entry.timer = self._context.after(
                _DUPLICATE_SECONDS, lambda: self._reject_duplicate(entry)
            )
        else:
            forming.holders[enrol.rank] = entry
            if len(forming.holders) == enrol.world_size:
                self._close(forming, enrol.job)

    def is_forming(self, job: JobKey) -> bool:
        return job in self._forming

    def release(self, generation: str, gone: Container[int]) -> list[tuple[str, Enrol]]:
        """Returns the joins that waited for these ranks to go, which must now enrol again."""
        freed = [
            each.entry
            for each in self._latecomers.values()
            if each.generation == generation and each.entry.enrol.rank in gone
        ]
        for entry in freed:
            self._forget_latecomer(entry.enrol.ticket)
        return [(entry.node, entry.enrol) for entry in freed]

    def withdraw(self, message: Withdraw) -> None:
        if message.timed_out and message.ticket in self._latecomers:
            self._reject_duplicate(self._latecomers[message.ticket].entry)
        self._forget_latecomer(message.ticket)
        entry = self._open_entry(message.ticket)
        if entry is None:
            return
        if not message.timed_out:
            self._remove(entry)
            return
        enrol = entry.enrol
        forming = self._forming[enrol.job]
        absent = _absent(forming, enrol.world_size)
        arrived = len(forming.holders.keys() | forming.timed_out)
        error = Timeout(
            f"{name_ranks(absent)} of job {enrol.job.name!r} never joined "
            f"({arrived} of {enrol.world_size} came to the root, {self._context.node}); "
            "check that every rank was started, with the same job name, root, and secret or user",
            cause=Cause.NEVER_JOINED,
            ranks=absent,
        )
        forming.timed_out.add(enrol.rank)
        self._reject(entry, error)

    def on_formed(self, formed: Formed) -> None:
        """A root that has restarted may be gathering ranks whose generation had formed already."""
        nodes = set()
        for member in formed.roster.members if self._forming else ():
            if entry := self._open_entry(member.ticket):
                self._remove(entry)
                nodes.add(entry.node)
        for node in sorted(nodes):
            self._links.send(node, Formed(formed.roster, formed.owner))

    def rank_states(self, ticket: str) -> tuple[RankState, ...]:
        """Which ranks have and have not arrived, in the job that a ticket is joining."""
        entry = self._open_entry(ticket)
        if entry is None:
            return ()
        forming = self._forming[entry.enrol.job]
        absent = _absent(forming, entry.enrol.world_size)
        return (
            *(RankState(rank, e.node, e.enrol.pid, JOINING) for rank, e in forming.holders.items()),
            *(RankState(rank, "", 0, Cause.NEVER_JOINED) for rank in absent),
        )

    def forget_node(self, node: str) -> None:
        """Drops the node's joins. Its ranks that still wait will enrol again."""
        for entry in list(self._by_node.get(node, ())):
            if self._open_entry(entry.enrol.ticket):
                self._remove(entry)
        for ticket in [t for t, each in self._latecomers.items() if each.entry.node == node]:
            self._forget_latecomer(ticket)

    def _forget_latecomer(self, ticket: str) -> None:
        if latecomer := self._latecomers.pop(ticket, None):
            self._context.stop(latecomer.entry.timer)

    def _unlist(self, entry: _Entry) -> None:
        ticket = entry.enrol.ticket
        del self._entries(ticket)[ticket], self._by_node[entry.node][entry]
        if not self._by_node[entry.node]:
            del self._by_node[entry.node]
        self._context.stop(entry.timer)

    def _remove(self, entry: _Entry) -> None:
        enrol, forming = entry.enrol, entry.forming
        self._unlist(entry)
        if entry in forming.duplicates:
            forming.duplicates.remove(entry)
        elif successor := next((r for r in forming.duplicates if r.enrol.rank == enrol.rank), None):
            forming.duplicates.remove(successor)
            self._context.stop(successor.timer)
            forming.holders[enrol.rank] = successor
        else:
            del forming.holders[enrol.rank]
        if not forming.holders:
            del self._forming[enrol.job]

    def _reject(self, entry: _Entry, error: Error) -> None:
        self._remove(entry)
        self._links.send(entry.node, Rejected(entry.enrol.ticket, error))

    def _reject_duplicate(self, duplicate: _Entry) -> None:
        enrol = duplicate.enrol
        if latecomer := self._latecomers.get(enrol.ticket):
            holder = latecomer.holder
            self._forget_latecomer(enrol.ticket)
        else:
            holder = self._forming[enrol.job].holders[enrol.rank]
            self._remove(duplicate)
        message = (
            f"join: rank {enrol.rank} of job {enrol.job.name!r} is taken by pid "
            f"{holder.enrol.pid} on node {holder.node}; expected each process to have its own "
            "rank, and each job its own name"
        )
        error = InvalidArgument(
            message, ranks=[enrol.rank], node=holder.node, pid=holder.enrol.pid or None
        )
        self._links.send(duplicate.node, Rejected(enrol.ticket, error))

    def _close(self, forming: _Forming, job: JobKey) -> None:
        generation = self._context.new_id()
        for duplicate in list(forming.duplicates):
            # Its timer runs on, since the holder's death may not have been reported yet.
            timer, duplicate.timer = duplicate.timer, None
            self._remove(duplicate)
            duplicate.timer, holder = timer, forming.holders[duplicate.enrol.rank]
            self._latecomers[duplicate.enrol.ticket] = _Latecomer(duplicate, holder, generation)
        del self._forming[job]
        self._context.work.add(generation, self._form(generation, job, forming.holders))

    def _form(self, generation: str, job: JobKey, holders: dict[int, _Entry]) -> Steps[None]:
        error = None
        try:
            roster = yield from self._maker.make(generation, job.name, holders)
        except Error as refusal:
            error = refusal.with_traceback(None)
        else:
            yield from self._on_formed(Formed(roster, job.owner))
        for ranks in chunks(range(len(holders))):
            for entry in map(holders.pop, ranks):
                self._unlist(entry)
                if error:
                    self._links.send(entry.node, Rejected(entry.enrol.ticket, error))
            yield

    def _open_entry(self, ticket: str) -> _Entry | None:
        """None once its job is complete. It stays listed a while, so that a repeat is ignored."""
        entry = self._entries(ticket).get(ticket)
        return entry if entry and self._forming.get(entry.enrol.job) is entry.forming else None


def _absent(forming: _Forming, world_size: int) -> list[int]:
    """The absent ranks. Those that came and timed out count only if no other is missing."""
    never_seen = (
        rank
        for rank in range(world_size)
        if rank not in forming.holders and rank not in forming.timed_out
    )
    return (
        list(islice(never_seen, MAX_RANKS))
        or sorted(forming.timed_out - forming.holders.keys())[:MAX_RANKS]
    )


def _mismatch(first: _Entry, later: _Entry) -> Mismatch | None:
    a, b = first.enrol, later.enrol
    if a.world_size != b.world_size:
        what, values = "world_size", (str(a.world_size), str(b.world_size))
    elif a.table and b.table and a.table != b.table:
        what, values = "rank table", (f"digest {a.table[:12]}", f"digest {b.table[:12]}")
    else:
        return None
    return Mismatch(
        f"join: {what} differs in job {a.job.name!r}: rank {a.rank} on {first.node} has "
        f"{values[0]} and rank {b.rank} on {later.node} has {values[1]}",
        ranks=[b.rank, a.rank],
        node=later.node,
    )
