"""One CreateChannels call: a batch of ends that succeeds whole, or is undone."""

from dataclasses import replace

from ranklink.errors import Cause, Error, Timeout
from ranklinkd.core.context import Context
from ranklinkd.core.diagnosing import Diagnosing
from ranklinkd.core.links import Links
from ranklinkd.core.model import End, Lease, State
from ranklinkd.core.pairing import Pairing
from ranklinkd.core.reports import Created
from ranklinkd.core.syncs import Syncs
from ranklinkd.core.values import ChannelKey, ChannelSpec, Route
from ranklinkd.core.wording import MOST_RANKS

# The daemon serves others, such as health checks, between the slices of a large batch.
_OPENED_AT_ONCE = 32
_OPENING_PAUSE = 0.0001


class Creation:
    def __init__(
        self,
        call: int,
        context: Context,
        links: Links,
        pairing: Pairing,
        syncs: Syncs,
        diagnosing: Diagnosing,
    ) -> None:
        self._call = call
        self._context = context
        self._links = links
        self._pairing = pairing
        self._syncs = syncs
        self._diagnosing = diagnosing
        self._items: list[tuple[End, ChannelSpec]] = []
        self._unready: dict[End, None] = {}
        self._deadline = 0.0
        self._brief = False

    def start(
        self,
        lease: Lease,
        batch: list[tuple[ChannelKey, Route, ChannelSpec]],
        timeout: float,
        *,
        brief: bool,
    ) -> None:
        self._deadline = self._context.now + timeout
        self._brief = brief
        lease.lapsed = None
        made = []
        for key, route, spec in batch:
            end = lease.find(key)
            if end is None:
                end = End(lease, key, spec.transport, route, asked_at=self._context.now)
                end.names_endpoints = bool(spec.local or spec.remote)
                end.local.update(spec.memory)
                lease.add(end)
                made.append(end)
            if self not in end.waiters:
                end.waiters.append(self)
            if end.state is not State.READY:
                self._unready[end] = None
            self._items.append((end, spec))
        if not self._unready:
            self._succeed()
            return
        self._context.defer(self._call, timeout, self._time_out, self._undo)
        self._open(made)

    def _open(self, ends: list[End], first: int = 0) -> None:
        """This goes on after the call has ended, as other calls may be waiting for its ends."""
        last = first + _OPENED_AT_ONCE
        for end in ends[first:last]:
            # Opening one can fail the call, which closes the rest.
            if end.state is State.WAITING:
                self._pairing.open(end)
        if last < len(ends):
            self._context.after(_OPENING_PAUSE, lambda: self._open(ends, last))

    def on_ready(self, end: End) -> None:
        del self._unready[end]
        if not self._unready:
            self._succeed()

    def on_failed(self, end: End, error: Error) -> None:
        self._fail(error)

    def _leave_ends(self) -> list[End]:
        ends = list(dict.fromkeys(end for end, _ in self._items))
        for end in ends:
            end.waiters.remove(self)
        return ends

    # Reused channels get their regions only now, so that a failed batch leaves them as they were.
    def _succeed(self) -> None:
        self._leave_ends()
        changed, reused = [], []
        for end, spec in self._items:
            if spec.memory and end.state is State.READY and self._pairing.publish(end, spec.memory):
                changed.append(end.lease.generation.target_of(end.peer))
            reused.append(end.is_claimed)
            end.is_claimed = True
        created = [
            Created(end.brief() if self._brief else end.report(), was)
            for (end, _), was in zip(self._items, reused, strict=True)
        ]
        self._syncs.reply(self._call, created, changed, self._deadline - self._context.now)

    def _undo(self, reason: Error | None = None) -> None:
        for end in self._leave_ends():
            if not (end.is_claimed or end.waiters or end.key.automatic):
                self._pairing.destroy(end, reason)

    def _fail(self, error: Error) -> None:
        self._undo(error)
        self._context.reply(self._call, error)

    def _time_out(self) -> None:
        end, now = next(iter(self._unready)), self._context.now
        lease, generation = end.lease, end.lease.generation
        peers = tuple(dict.fromkeys(end.peer for end in self._unready))[:MOST_RANKS]
        wait = replace(end.wait(now), peers=peers)
        lease.lapsed = wait, now
        trouble = end.trouble
        if not self._links.is_up(generation.node_of(end.peer)):
            trouble = self._links.trouble(generation.target_of(end.peer))
        if trouble:
            deed = f"is out of reach, so channel {end.key.name!r} is not ready: {trouble}"
            self._fail(generation.blame(type(trouble), trouble.cause, end.peer, deed))
            return
        deed = f"has not asked for this channel ({wait.detail})"
        if end.open_deal:
            deed = f"has not made its queue pairs for this channel ({wait.detail})"
        error = generation.blame(Timeout, Cause.NOT_CALLING, end.peer, deed)
        error.ranks = list(peers)
        self._undo(error)
        if end.key.automatic:
            self._context.reply(self._call, error)
        else:
            self._diagnosing.explain(self._call, lease, wait, error)
