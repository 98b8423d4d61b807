"""What stands behind a group: its members, its plans, and what happens when a collective fails."""

import time
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache
from hashlib import blake2b

from ranklink import _native
from ranklink._async.steps import Steps, pause, poll
from ranklink._base import checks, faults
from ranklink._channels import default_channels
from ranklink._diagnosis import explain, signatures
from ranklink._session.member import Member
from ranklink.collectives import preferences, program, scheduler, selection
from ranklink.collectives.layout import Layout
from ranklink.collectives.schedule import Call, Operation
from ranklink.errors import Cause, Error, InvalidArgument, PeerLost, StaleHandle
from ranklink.v1.diagnosis_pb2 import Wait

# A rank that dies just after a collective has done its part, so the collective gets time to end.
_GRACE_SECONDS = 0.5
# Under the 0.25 s after which the daemon takes a wait for stuck.
_SHOW_SECONDS = 0.1
_MOST_PLANS = 256
_MOST_PEERS_SHOWN = 128
_LONGEST_NAME = 255


class Communicator:
    def __init__(self, member: Member, ranks: Sequence[int], name: str, context: int = 0) -> None:
        """`ranks` are the members' ranks in the job. The job's own group has context 0."""
        self.member = member
        self.ranks = ranks
        self.rank = ranks.index(member.rank)
        self.name = name
        self.is_job = context == 0
        self.native = _native.Group(member.worker, ranks, context, member.options.transfer_timeout)
        self.handle: object = None
        """The object that the user holds."""
        self.recording: _native.Recording | None = None
        self._context = context
        self._children: Counter[int] = Counter()
        self._hears_of_closes = self.is_job
        self._is_showing = False
        self._load = lru_cache(_MOST_PLANS)(self._load_program)
        with member.lock:
            member.groups[self.native.id] = self
            for rank, error in member.gone.items():
                self.on_gone(rank, error)

    def check(self, operation: str) -> None:
        self.member.check(operation)
        if self.native.id not in self.member.groups:
            raise StaleHandle(f"{operation}: the group is closed")

    def subgroup(self, ranks: object, name: str | None) -> "Communicator":
        """Its members work out the same context without a word to each other."""
        self.check("new_group")
        places = checks.integers("new_group", "ranks", ranks, len(self.ranks) - 1)
        if len(set(places)) < len(places) or self.rank not in places:
            expected = f"distinct ranks, the caller's ({self.rank}) among them"
            raise InvalidArgument.of("new_group", "ranks", list(places), expected)
        if name is not None:
            checks.text("new_group", "name", name, _LONGEST_NAME)
        kind = _digest(places, name)
        with self.member.lock:
            self._children[kind] += 1
            digest = _digest(self._context, places, name, self._children[kind])
        # Even, and neither the job's nor the one that means every context.
        context = 2 * (digest % (2**63 - 2) + 1)
        name = name or f"{self.name}/{digest >> 32:08x}"
        return Communicator(self.member, [self.ranks[place] for place in places], name, context)

    def hear_of_closes(self) -> None:
        """A receive from any source ends when all others have closed, which only lanes can tell."""
        if not self._hears_of_closes:
            self._hears_of_closes = True
            default_channels.ensure(
                self.member, *(rank for rank in self.ranks if rank != self.member.rank)
            )

    def place_of(self, rank: int) -> int:
        """A member's rank in this group, from its rank in the job. Others keep theirs."""
        return self.ranks.index(rank) if rank in self.ranks else rank

    @cached_property
    def layout(self) -> Layout:
        members = (self.member.roster.members[rank] for rank in self.ranks)
        return Layout((member.pod, member.site) for member in members)

    def plan(
        self,
        name: str,
        count: int,
        input_count: int,
        itemsize: int,
        root: int,
        algorithm: object,
        splits: tuple[object, object] | None,
    ) -> _native.Program:
        """The native group calls this for a shape that it has not seen."""
        operation = Operation(name)
        call = Call(operation, count, itemsize, root)
        if operation is Operation.ALL_TO_ALL:
            call = self._with_splits(call, input_count, *(splits or (None, None)))
        if algorithm is None:
            return self._load(call, self.member.options.wishes.get(operation, preferences.Wish()))
        return self._load(call, preferences.from_argument(operation, algorithm))

    def _with_splits(
        self, call: Call, input_count: int, outgoing: object, incoming: object
    ) -> Call:
        size = len(self.ranks)
        out_splits = checks.splits("out_splits", outgoing, "out", call.count, size)
        in_splits = checks.splits("in_splits", incoming, "data", input_count, size)
        if out_splits[self.rank] != in_splits[self.rank]:
            expected = f"{in_splits[self.rank]}, which is what this rank sends itself"
            parameter = f"out_splits[{self.rank}]"
            raise InvalidArgument.of("all_to_all", parameter, out_splits[self.rank], expected)
        return Call(call.operation, call.count, call.itemsize, 0, out_splits, in_splits)

    def _load_program(self, call: Call, wish: preferences.Wish) -> _native.Program:
        choice = selection.select(call, self.layout, wish).choice
        schedule = scheduler.schedule(call, self.layout, choice, self.rank)
        # A collective that stalls compares notes with the next rank.
        peers = schedule.peers | {(self.rank + 1) % len(self.ranks)}
        default_channels.ensure(self.member, *(self.ranks[peer] for peer in peers - {self.rank}))
        return program.load(schedule, choice, call.itemsize, self.ranks)

    def describe(self, operation: str, number: int) -> Wait:
        """The daemon counts only the job's own collectives. For others it follows the waits."""
        running, _, _, awaited, _ = self.native.status()
        wait = Wait(operation=operation, peers=sorted(set(awaited))[:_MOST_PEERS_SHOWN])
        if not self.is_job:
            wait.detail = f"group {self.name!r}"
        elif operation != "run":
            wait.collective = max(number, running)
        return wait

    def show_while_running(self) -> None:
        """Without this, the daemon could not tell that this rank has made a subgroup's call."""
        if not (self.is_job or self._is_showing):
            self._is_showing = True
            self.member.background.start(self._show_running())

    def _show_running(self) -> Steps[None]:
        waits = self.member.waits
        while True:
            yield from pause(_SHOW_SECONDS)
            # Cleared first, so that a call which starts right now is not missed.
            self._is_showing = False
            if not self.native.is_busy():
                waits.show_running(self.native.id, None)
                return
            self._is_showing = True
            number, signature, *_ = self.native.status()
            running = self.describe(signatures.operation_of(signature), number)
            waits.show_running(self.native.id, running)

    def on_trouble(self) -> None:
        self.member.background.start(self._judge())

    def _judge(self) -> Steps[None]:
        member = self.member
        number, mine, started, _, trouble = self.native.status()
        if trouble is None:
            return
        peer, failure, theirs = trouble
        if theirs:
            error: Error = signatures.mismatch(
                self.name, number, (member.rank, mine), (peer, theirs)
            )
        elif failure:
            error = yield from explain.failure(member, failure, peer, member.lanes.get(peer))
        else:
            wait = self.describe(signatures.operation_of(mine), number)
            waited = time.monotonic() - started
            with member.waits.showing(wait, started, deadline=started):
                error = yield from explain.timeout(member, wait, started)
            error = error.reworded(f"rank {member.rank} timed out after {waited:.1f} s: {error}")
        self.fail(error)

    def fail(self, error: Error) -> None:
        """Ends this group's collectives at every member. Only a lost peer spares its messages."""
        fault = faults.pack(faults.at_its_source(error))
        # The caller wakes at the abort, and its next send must fail already.
        if not isinstance(error, PeerLost):
            if self.is_job:
                self.member.worker.close_default_channels(fault)
            else:
                self.native.close(fault, fault, breaks=True)
        self.native.abort(fault)

    def on_gone(self, rank: int, error: Error) -> None:
        if rank not in self.ranks:
            return
        member, fault = self.member, faults.pack(error)
        self.native.fail_unstarted(fault)
        if error.cause != Cause.LEFT:
            background = member.background
            background.call(background.loop.call_later, _GRACE_SECONDS, self.fail, error)
        if error.cause != Cause.LEFT or self._is_alone():
            self.native.fail_any_source(fault)

    def _is_alone(self) -> bool:
        gone = self.member.gone
        is_possible = len(gone) >= len(self.ranks) - 1
        return is_possible and all(rank in gone or rank == self.member.rank for rank in self.ranks)

    def close(self, deadline: float) -> Steps[None]:
        """For a subgroup. The lanes beneath it go on, and so do its sends."""
        member = self.member
        if self.native.id not in member.groups or member.is_closed:
            return
        try:
            yield from poll(lambda: not self.native.is_busy(), deadline)
        finally:
            left = member.blame(
                PeerLost, Cause.LEFT, member.rank, f"has closed group {self.name!r}"
            )
            closed = StaleHandle("the group is closed")
            self.native.close(faults.pack(closed), faults.pack(left), breaks=False)
            with member.lock:
                member.groups.pop(self.native.id, None)
            default_channels.note_close(member, self.ranks)


def _digest(*fields: object) -> int:
    return int.from_bytes(blake2b(repr(fields).encode(), digest_size=8).digest())
