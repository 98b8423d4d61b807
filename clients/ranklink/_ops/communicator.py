"""The state behind a `Group`: its ranks, its compiled collectives, and how they fail."""

import time
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, lru_cache
from hashlib import blake2b

from ranklink import _native
from ranklink._async.steps import Steps, pause, poll
from ranklink._base import checks, faults
from ranklink._diagnosis import signatures
from ranklink._diagnosis.page import shown_peers
from ranklink._lifecycle.member import Member
from ranklink.collectives import in_segment, preferences, program, scheduler, selection, shortcuts
from ranklink.collectives.layout import Layout
from ranklink.collectives.preferences import Preference
from ranklink.collectives.schedule import Call, Operation
from ranklink.errors import Cause, Error, InvalidArgument, PeerLost, StaleHandle
from ranklink.v1.diagnosis_pb2 import Wait

# A rank that dies just after a collective has done its part, so the collective gets time to end.
_GRACE_SECONDS = 0.5
# Less than the 0.25 s after which the daemon considers a wait stuck.
_SHOW_SECONDS = 0.1
_MAX_PROGRAMS = 256
_MAX_NAME_LENGTH = 255
# A segment needs a channel between every two members. A larger group gets one once it has those.
_MAX_CONNECTED_FOR_SEGMENT = 8


class Communicator:
    def __init__(
        self, member: Member, ranks: Sequence[int], name: str, context: int, *, is_job: bool
    ) -> None:
        """`ranks` are as the job numbers them. `context` marks the group's messages."""
        self.member = member
        self.ranks = ranks
        self.rank = ranks.index(member.job.rank)
        self.name = name
        self.is_job = is_job
        """Whether it is from `init`, `shrink` or `recover`, and so no subgroup."""
        self.is_first = context == 0
        """Whether it is the group that the job started as."""
        self.round = member.job.group_round
        self.lost: list[int] = []
        worker, timeout = member.runtime.worker, member.job.transfer_timeout
        self.native = _native.Group(worker, ranks, context, timeout)
        self.connected = member.channels.defaults
        self.handle: object = None
        """The object that the user holds."""
        self.recording: _native.Recording | None = None
        self._context = context
        self._subgroups: Counter[int] = Counter()
        """How many have been made with each list of ranks and name."""
        self._needs_connecting = not self.is_job
        self._is_showing = False
        self._load = lru_cache(_MAX_PROGRAMS)(self._load_program)
        with member.runtime.lock:
            member.groups.add(self)
            for rank, error in member.job.gone.items():
                self.on_gone(rank, error)

    @property
    def is_newest(self) -> bool:
        return self.round == self.member.job.group_round

    def check(self, operation: str) -> None:
        self.member.runtime.check(operation)
        if not self.member.groups.get(self.native.id):
            raise StaleHandle(f"{operation}: the group is closed")

    def capture(self, recording: _native.Recording | None) -> None:
        """Records later calls and does not run them, until it is called with None."""
        self.recording = recording
        self.native.capture(recording)

    def subgroup(self, ranks: object, name: str | None) -> "Communicator":
        """Its members all compute the same context, so they need not exchange anything."""
        self.check("new_group")
        chosen = checks.integers("new_group", "ranks", ranks, len(self.ranks) - 1)
        if len(set(chosen)) < len(chosen) or self.rank not in chosen:
            expected = f"distinct ranks, the caller's ({self.rank}) among them"
            raise InvalidArgument.of("new_group", "ranks", list(chosen), expected)
        if name is not None:
            checks.text("new_group", "name", name, _MAX_NAME_LENGTH)
        kind = _digest(chosen, name)
        with self.member.runtime.lock:
            self._subgroups[kind] += 1
            identity = self._context, chosen, name, self._subgroups[kind]
        name = name or f"{self.name}/{_digest(*identity) >> 32:08x}"
        members = [self.ranks[rank] for rank in chosen]
        return Communicator(self.member, members, name, context_of(*identity), is_job=False)

    def connect_all(self) -> None:
        """For a receive from any source, which must end once all other members have closed.

        A subgroup's close travels only on default channels.
        """
        if self._needs_connecting:
            self._needs_connecting = False
            own = self.member.job.rank
            self.member.default_channels.ensure(rank for rank in self.ranks if rank != own)

    def rank_in_group(self, rank: int) -> int:
        """A member's rank in this group, from its rank in the job. A non-member's is unchanged."""
        return self.ranks.index(rank) if rank in self.ranks else rank

    @cached_property
    def layout(self) -> Layout:
        members = (self.member.job.roster.members[rank] for rank in self.ranks)
        return Layout((member.pod, member.site) for member in members)

    @property
    def _may_share_memory(self) -> bool:
        options = self.member.options
        return not options.transport or options.drivers[options.transport].is_local

    def compile(
        self,
        name: str,
        count: int,
        input_count: int,
        itemsize: int,
        root: int,
        algorithm: object,
        splits: tuple[object, object] | None,
    ) -> _native.Program:
        """The native group calls this the first time that it meets these arguments."""
        operation = Operation(name)
        call = Call(operation, count, itemsize, root)
        if operation is Operation.ALL_TO_ALL:
            call = self._with_splits(call, input_count, *(splits or (None, None)))
        if algorithm is None:
            return self._load(call, self.member.options.algorithms.get(operation, Preference()))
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

    def _load_program(self, call: Call, preference: Preference) -> _native.Program:
        choice = selection.select(call, self.layout, preference).choice
        schedule = scheduler.schedule(call, self.layout, choice, self.rank)
        shortcut = shortcuts.schedule(call, self.layout, choice, self.rank, schedule)
        # A stalled collective sends its signature to the next rank, to detect a mismatch.
        peers = schedule.peers | (shortcut or schedule).peers | {(self.rank + 1) % len(self.ranks)}
        shared = None
        if self._may_share_memory:
            shared = in_segment.schedule(call, self.layout, choice, self.rank)
        if shared and len(self.ranks) <= _MAX_CONNECTED_FOR_SEGMENT:
            peers = set(range(len(self.ranks)))
        self.member.default_channels.ensure(self.ranks[peer] for peer in peers - {self.rank})
        return program.load(call, choice, self.ranks, schedule, shortcut, shared)

    def describe(self, operation: str, number: int) -> Wait:
        """The daemon counts only the first group's collectives. For others it follows `peers`."""
        running, _, _, awaited, *_ = self.native.status()
        wait = Wait(operation=operation, peers=shown_peers(awaited))
        if not self.is_first:
            wait.detail = f"group {self.name!r}"
        elif operation != "run":
            wait.collective = max(number, running)
        return wait

    def show_while_running(self) -> None:
        """Without this, the daemon could not tell that this rank has made a subgroup's call."""
        if not (self.is_first or self._is_showing):
            self._is_showing = True
            self.member.runtime.background.start(self._show_running())

    def _show_running(self) -> Steps[None]:
        page = self.member.page
        while True:
            yield from pause(_SHOW_SECONDS)
            # Cleared first, so that a call which starts right now is not missed.
            self._is_showing = False
            if not self.native.is_busy():
                page.show_running(self.native.id, None)
                return
            self._is_showing = True
            number, signature, *_, awaits_stream = self.native.status()
            running = self.describe(signatures.operation_of(signature), number)
            page.show_running(self.native.id, None if awaits_stream else running)

    def on_stuck(self) -> None:
        """The running collective has met a mismatch, a failed channel or its deadline."""
        self.member.runtime.background.start(self._fail_stuck())

    def _fail_stuck(self) -> Steps[None]:
        member = self.member
        number, mine, started, _, stuck, awaits_stream = self.native.status()
        if stuck is None:
            return
        peer, failure, theirs = stuck
        if theirs:
            error: Error = signatures.mismatch(
                self.name, number, (member.job.rank, mine), (peer, theirs)
            )
        elif failure:
            error = yield from member.dead_peers.explain(failure, peer, None)
        elif awaits_stream:
            error = member.stager.busy_stream()
        else:
            wait = self.describe(signatures.operation_of(mine), number)
            waited = time.monotonic() - started
            with member.page.showing(wait, started, deadline=started):
                error = yield from member.timeouts.explain(wait, started)
            error = error.reworded(
                f"rank {member.job.rank} timed out after {waited:.1f} s: {error}"
            )
        self.fail(error)

    def fail(self, error: Error) -> None:
        """Fails the collectives at every member, and the messages too unless a peer was lost."""
        fault = faults.pack(faults.without_context(error))
        # The caller wakes at the abort, and its next send must fail already.
        if not isinstance(error, PeerLost):
            self.native.break_messages(fault)
        self.native.abort(fault)

    def on_gone(self, rank: int, error: Error) -> None:
        if rank not in self.ranks:
            return
        member, fault = self.member, faults.pack(error)
        self.native.fail_unstarted(fault)
        if error.cause != Cause.LEFT:
            background = member.runtime.background
            background.call(background.loop.call_later, _GRACE_SECONDS, self.fail, error)
        if error.cause != Cause.LEFT or self._is_alone():
            self.native.fail_any_source(fault)

    def _is_alone(self) -> bool:
        gone = self.member.job.gone
        is_possible = len(gone) >= len(self.ranks) - 1
        return is_possible and all(
            rank in gone or rank == self.member.job.rank for rank in self.ranks
        )

    def close(self, deadline: float) -> Steps[None]:
        """For a subgroup. Its sends go on, and so do the default channels."""
        member = self.member
        if not member.groups.get(self.native.id) or member.runtime.is_closed:
            return
        try:
            yield from poll(lambda: not self.native.is_busy(), deadline)
        finally:
            left = member.job.blame(
                PeerLost, Cause.LEFT, member.job.rank, f"has closed group {self.name!r}"
            )
            self.end(StaleHandle("the group is closed"), left)

    def end(self, own: Error, told: Error) -> None:
        """This rank's later calls raise `own`, and the peers' calls that need it raise `told`."""
        member = self.member
        self.native.close(faults.pack(own), faults.pack(told))
        with member.runtime.lock:
            member.groups.remove(self)
        member.default_channels.on_group_closed(r for r in self.ranks if r not in member.job.gone)


def context_of(*identity: object) -> int:
    """An even number, other than the first group's 0 and the value that means any context."""
    return 2 * (_digest(*identity) % (2**63 - 2) + 1)


def _digest(*fields: object) -> int:
    return int.from_bytes(blake2b(repr(fields).encode(), digest_size=8).digest())
