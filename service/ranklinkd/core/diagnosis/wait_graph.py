"""Finds the culprits by following chains of waits to their ends, from the ranks' states alone.

A wait is a hop in a chain only if there is evidence that it needs its peer to make a call.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import TypeVar

from ranklink.errors import Cause, Error, Timeout
from ranklinkd.core.records.activity import JOINING, RUNNING, Activity, Culprit, RankState, Wait
from ranklinkd.core.wording import MAX_RANKS, name_ranks
from ranklinkd.core.work import ITEMS_PER_STEP, Steps

T = TypeVar("T")
U = TypeVar("U")

STALL_SECONDS = 0.25
"""A wait in which a byte has moved more recently than this is making progress."""

# A wait that timed out this recently still counts. Ranks that wait for each other time out moments
# apart, and should all get the same diagnosis.
_TIMED_OUT_SECONDS = 3.0
_MAX_HOPS_SHOWN = 8
# In units of one visit to a rank.
_COST_OF_CULPRIT = 4
_CREATE = "create_channel"
_MATCHING = {"send": "recv", "recv": "send", _CREATE: _CREATE}

# The most severe cause first.
_DESCRIPTIONS: dict[str, str] = {
    Cause.DIED: "has died",
    Cause.NODE_LOST: "is cut off: its node has stopped answering",
    Cause.LINK_DOWN: "is out of reach: its node does not answer",
    Cause.DAEMON_DOWN: "cannot be asked: its node is up, but its daemon is not answering",
    Cause.FROZEN: "is frozen: its process is stopped",
    Cause.NEVER_JOINED: "has never joined",
    Cause.DEADLOCK: "is deadlocked",
    Cause.LEFT: "has left the job",
    Cause.NOT_CALLING: "is alive, but has not made the matching call",
}
CULPRIT_CAUSES = tuple(map(str, _DESCRIPTIONS))
_COLLECTIVES = (
    *("barrier", "all_reduce", "reduce", "broadcast", "all_gather"),
    *("reduce_scatter", "gather", "scatter", "all_to_all"),
)
_FAILURES = _DESCRIPTIONS.keys() - {Cause.LEFT}
# A call that waits for such a rank fails without a time-out. Until the waiting rank acts on that
# failure, it counts as not calling.
_GONE = (Cause.DIED, Cause.NODE_LOST, Cause.LEFT)


@dataclass(frozen=True, slots=True)
class Finding:
    culprits: tuple[Culprit, ...]
    cycle: tuple[int, ...]
    error: Error | None = None


class WaitGraph:
    """Works in steps, since a job can have a million ranks. A small job takes only one."""

    def __init__(
        self,
        states: Mapping[int, RankState],
        lapsed_within: float = 0.0,
        stalled_for: float = STALL_SECONDS,
    ) -> None:
        self._states = states
        self._stalled_for = stalled_for
        self._lapsed_within = min(lapsed_within, _TIMED_OUT_SECONDS)
        self._silent: dict[int, set[int]] = {}
        """Silent connections between running ranks, listed at both ends. Only a sender notices."""
        self._present: list[int] = []
        self._not_running: list[int] = []
        self._absent: tuple[int, ...] = ()
        self._behind: dict[int, tuple[int, ...]] = {}
        self._waits: dict[int, list[Wait]] = {}
        self._cost = 0
        self.has_moving_waits = False
        """After a diagnosis: whether some wait was ignored because it has not stalled yet."""

    def _is_step_over(self) -> bool:
        """Counts one visit to a rank."""
        self._cost += 1
        if is_over := self._cost >= ITEMS_PER_STEP:
            self._cost = 0
        return is_over

    def _collect(self, items: Iterable[T], pick: Callable[[T], U | None]) -> Steps[list[U]]:
        """The results of `pick` that are not None, in steps."""
        picked = []
        for item in items:
            if (value := pick(item)) is not None:
                picked.append(value)
            if self._is_step_over():
                yield
        return picked

    def _index(self) -> Steps[None]:
        states = self._states
        absent = yield from self._collect(
            states, lambda rank: rank if states[rank].state == Cause.NEVER_JOINED else None
        )
        self._absent = tuple(absent)
        for rank, state in states.items():
            self._waits[rank] = self._current_waits(state)
            if state.state not in _GONE:
                self._present.append(rank)
                if state.state != RUNNING:
                    self._not_running.append(rank)
            if activity := state.activity:
                self.has_moving_waits |= any(map(self._is_moving, activity.waits))
                self._cost += len(activity.waits) + len(activity.silent_peers)
                for peer in activity.silent_peers if state.state == RUNNING else ():
                    if peer != rank and peer in states and states[peer].state == RUNNING:
                        self._silent.setdefault(rank, set()).add(peer)
                        self._silent.setdefault(peer, set()).add(rank)
            if self._is_step_over():
                yield

    def _current_waits(self, state: RankState) -> list[Wait]:
        if state.state == JOINING:
            return [Wait("init", self._absent)] if self._absent else []
        if state.state != RUNNING or state.activity is None:
            return []
        return [wait for wait in state.activity.waits if self._is_current(wait, state.activity)]

    def _is_current(self, wait: Wait, activity: Activity) -> bool:
        if wait.lapsed is None:
            return True
        return wait.lapsed < self._lapsed_within and _is_last(wait, activity)

    def _peers(self, rank: int, wait: Wait) -> Iterable[int]:
        """The ranks that hold a wait up."""
        behind = self._ranks_behind(wait.collective) if wait.collective else ()
        # A collective that every rank has entered ends with no further call.
        needs_call = not wait.one_sided and bool(behind or not wait.collective)
        is_stuck = needs_call and not self._is_moving(wait)
        peers: Iterable[int] = behind or wait.peers or self._present
        if not is_stuck and peers is not wait.peers:
            peers = self._not_running  # The same answer, without visiting every rank.
        elif wait.operation in _COLLECTIVES and not wait.collective:
            peers = self._through_background(wait.detail, peers)
        for peer in peers:
            self._cost += 1
            if peer == rank or peer not in self._states:
                continue
            if self._states[peer].state != RUNNING or (
                is_stuck
                and peer not in self._silent.get(rank, ())
                and not self._is_matched(rank, wait, peer)
            ):
                yield peer

    def _through_background(self, group: str, peers: Iterable[int]) -> Iterator[int]:
        """Replaces a peer that runs the collective in the background with the ranks it awaits."""
        seen, queue = set(), deque(peers)
        while queue:
            if (peer := queue.popleft()) in seen or peer not in self._states:
                continue
            seen.add(peer)
            self._cost += 1
            state = self._states[peer]
            running = state.activity.running if state.activity and state.state == RUNNING else ()
            if theirs := next((wait for wait in running if wait.detail == group), None):
                queue += theirs.peers
            else:
                yield peer

    def _is_moving(self, wait: Wait) -> bool:
        return wait.stalled is not None and wait.stalled < self._stalled_for

    def _is_matched(self, rank: int, wait: Wait, peer: int) -> bool:
        """Whether the peer has made the matching call, so that only the transfer remains."""
        return any(
            (theirs.operation, theirs.detail) == (_MATCHING.get(wait.operation), wait.detail)
            and (not theirs.peers or rank in theirs.peers)
            and theirs.lapsed is None
            for theirs in self._waits[peer]
        )

    def _unreachable(self, ranks: Iterable[int]) -> Steps[list[Culprit]]:
        """The ranks that these wait for over a silent connection."""
        culprits = {}
        for rank in ranks if self._silent else ():
            for wait in self._waits[rank]:
                near = rank
                if wait.collective and rank not in self._silent:
                    # A collective needs the other ranks' connections too.
                    near = next(iter(self._silent), rank)
                for far in self._silent.get(near, ()):
                    if wait.collective or not wait.peers or far in wait.peers:
                        culprits[far] = near
                    if self._is_step_over():
                        yield
            if self._is_step_over():
                yield
        problem = "cannot be reached: its connection to rank {} carries no packets"
        return (
            yield from self._collect(
                culprits, lambda r: self._culprit(r, Cause.LINK_DOWN, problem.format(culprits[r]))
            )
        )

    def _ranks_behind(self, collective: int) -> tuple[int, ...]:
        """The ranks that have not entered the collective, or that are not running."""
        if collective not in self._behind:
            self._cost += len(self._present)
            self._behind[collective] = tuple(
                rank
                for rank in self._present
                if (state := self._states[rank]).state != RUNNING
                or (state.activity and state.activity.collectives < collective)
            )
        return self._behind[collective]

    def wait_for(self, rank: int, peer: int) -> Wait:
        """The rank's last call that the peer holds up. There must be one."""
        waits = self._waits[rank]
        if len(waits) == 1:
            return waits[0]
        return next(wait for wait in reversed(waits) if peer in self._peers(rank, wait))

    def first_awaited(self, rank: int) -> tuple[int, ...]:
        peers = (peer for wait in self._waits[rank] for peer in self._peers(rank, wait))
        return tuple(dict.fromkeys(islice(peers, MAX_RANKS)))

    def _explore(self, starts: Iterable[int]) -> Steps[tuple[list[int], dict[int, int | None]]]:
        """The ranks at the ends of chains, and for each rank reached the one before it."""
        came_from: dict[int, int | None] = dict.fromkeys(starts)
        ends, queue, followed = [], deque(came_from), set()
        while queue:
            rank = queue.popleft()
            if not self._waits[rank] or not any(
                self._is_blocked(rank, w) for w in self._waits[rank]
            ):
                ends.append(rank)
            for wait in self._waits[rank]:
                if self._is_shared(wait):
                    if wait.collective in followed:
                        continue
                    followed.add(wait.collective)
                for peer in self._peers(rank, wait):
                    if peer not in came_from:
                        came_from[peer] = rank
                        queue.append(peer)
                    if self._is_step_over():
                        yield
            if self._is_step_over():
                yield
        return ends, came_from

    def _is_shared(self, wait: Wait) -> bool:
        """Whether all such waits await the same ranks: one collective, or any-source receives."""
        is_wide = bool(self._ranks_behind(wait.collective)) if wait.collective else not wait.peers
        return is_wide and not wait.one_sided and not self._is_moving(wait)

    def _is_blocked(self, rank: int, wait: Wait) -> bool:
        return next(iter(self._peers(rank, wait)), None) is not None

    def _next(self, rank: int) -> int | None:
        return next((p for wait in self._waits[rank] for p in self._peers(rank, wait)), None)

    def _cycle_from(self, start: int, cleared: set[int]) -> Steps[tuple[int, ...]]:
        path: dict[int, int] = {}
        rank: int | None = start
        while rank is not None and rank not in path and rank not in cleared:
            path[rank] = len(path)
            rank = self._next(rank)
            if self._is_step_over():
                yield
        cleared.update(path)
        return tuple(path)[path[rank] :] if rank is not None and rank in path else ()

    def diagnose_job(self) -> Steps[Finding]:
        yield from self._index()
        states = self._states
        waiting = yield from self._collect(states, lambda r: None if self._next(r) is None else r)
        ends, came_from = yield from self._explore(waiting)
        ends = yield from self._collect(
            ends, lambda end: None if self._is_busy(end, came_from[end]) else end
        )
        failed = yield from self._collect(
            states, lambda rank: rank if states[rank].state in _FAILURES else None
        )
        culprits = yield from self._unreachable(states)
        explained = self._silent if culprits else {}
        culprits += yield from self._collect(
            dict.fromkeys(ends + failed), lambda r: None if r in explained else self._culprit(r)
        )
        cycle = yield from self._first_deadlock(waiting)
        culprits += yield from self._deadlocked(cycle)
        return Finding((yield from self._by_severity(culprits)), cycle)

    def _first_deadlock(self, waiting: list[int]) -> Steps[tuple[int, ...]]:
        cleared: set[int] = set()
        for rank in waiting:
            cycle = yield from self._cycle_from(rank, cleared)
            # A receive from any rank is not stuck while some rank is free to send.
            if (yield from self._is_deadlock(cycle)) and not (yield from self._explore(cycle))[0]:
                return cycle
            if self._is_step_over():
                yield
        return ()

    def _deadlocked(self, ranks: Iterable[int]) -> Steps[list[Culprit]]:
        return self._collect(ranks, lambda rank: self._culprit(rank, Cause.DEADLOCK))

    def _by_severity(self, culprits: list[Culprit]) -> Steps[tuple[Culprit, ...]]:
        by_cause: dict[str, dict[int, Culprit]] = {cause: {} for cause in _DESCRIPTIONS}
        yield from self._collect(culprits, lambda c: by_cause[c.cause].setdefault(c.rank, c))
        return tuple(alike[rank] for alike in by_cause.values() for rank in sorted(alike))

    def _is_busy(self, rank: int, waiter: int | None) -> bool:
        """Whether the rank has been inside a call that needs no peer since its waiter stalled."""
        if waiter is None:
            return False
        stuck = max(wait.stalled or wait.seconds for wait in self._waits[waiter])
        return any(wait.seconds + STALL_SECONDS >= stuck for wait in self._waits[rank])

    def _is_deadlock(self, cycle: tuple[int, ...]) -> Steps[bool]:
        """A cycle of collectives on one group is no deadlock: its ranks only wait for data."""
        hops = pairwise((*cycle, *cycle[:1]))
        waits = yield from self._collect(hops, lambda hop: self.wait_for(*hop))
        is_one_group = len({wait.detail for wait in waits}) == 1
        return bool(cycle) and not (
            is_one_group and all(w.operation in _COLLECTIVES for w in waits)
        )

    def diagnose_call(self, rank: int, wait: Wait) -> Steps[Finding]:
        yield from self._index()
        finding = yield from self._follow(rank, wait)
        if not finding.error or wait.operation != _CREATE:
            return finding
        # The peer may have asked for a channel that differs, given up and moved on.
        text = str(finding.error)
        for peer in wait.peers[:_MAX_HOPS_SHOWN]:
            activity = self._states[peer].activity if peer in self._states else None
            for theirs in activity.waits if activity else ():
                if (
                    theirs.operation == _CREATE
                    and rank in theirs.peers
                    and theirs.detail not in text
                ):
                    text += f"; rank {peer} has asked for another channel ({theirs.detail})"
        return replace(finding, error=finding.error.reworded(text))

    def _follow(self, rank: int, wait: Wait) -> Steps[Finding]:
        shown = (w for w in self._waits[rank] if w.operation == wait.operation)
        is_moving = any(map(self._is_moving, shown))
        self._waits[rank] = [replace(wait, stalled=None)]
        ends, came_from = yield from self._explore([rank])
        if unreachable := (yield from self._unreachable(came_from)):
            culprits = yield from self._by_severity(unreachable)
            return Finding(culprits, (), _timeout(culprits, ""))
        if self._next(rank) is None:
            return (yield from self._unfinished(wait))
        if not ends:
            cycle = yield from self._cycle_from(rank, set())
            if (is_moving and rank in cycle) or not (yield from self._is_deadlock(cycle)):
                return (yield from self._unfinished(wait))
            others_first = sorted(cycle, key=rank.__eq__)
            culprits = tuple((yield from self._deadlocked(others_first)))
            text = f"deadlock: {self._describe_chain([*cycle, cycle[0]])}"
            return Finding(culprits, cycle, _timeout(culprits, text, is_complete=True))
        blamed = yield from self._collect(
            ends, lambda end: self._timeout_culprit(end, came_from, rank)
        )
        culprits = yield from self._by_severity(blamed)
        chain = [culprits[0].rank]
        while (before := came_from[chain[-1]]) is not None:
            chain.append(before)
        chain.reverse()
        return Finding(
            culprits,
            (),
            _timeout(culprits, self._describe_chain(chain if wait.detail else chain[1:])),
        )

    def _unfinished(self, wait: Wait) -> Steps[Finding]:
        peers = (peer for peer in wait.peers if peer in self._states)
        problem = "is alive, but has not finished it in time"
        culprits = tuple(
            (
                yield from self._collect(
                    peers, lambda r: self._culprit(r, Cause.NOT_CALLING, problem)
                )
            )
        )
        return Finding(culprits, (), _timeout(culprits, "") if culprits else None)

    def _timeout_culprit(self, end: int, came_from: dict[int, int | None], caller: int) -> Culprit:
        """If a chain ends at a rank that is gone, blames its waiter: no Timeout has that cause."""
        if self._states[end].state not in _GONE:
            return self._culprit(end)
        before = came_from[end]
        blamed = end if before in (None, caller) else before
        assert blamed is not None
        return self._culprit(blamed, Cause.NOT_CALLING)

    def _describe_chain(self, chain: list[int]) -> str:
        hops = [
            f"rank {rank} waits for rank {peer} in {describe(self.wait_for(rank, peer))}"
            for rank, peer in pairwise(chain[: _MAX_HOPS_SHOWN + 1])
        ]
        return "; ".join(hops + ["and so on"] * (len(chain) > _MAX_HOPS_SHOWN + 1))

    def _culprit(self, rank: int, cause: str = "", problem: str = "") -> Culprit:
        self._cost += _COST_OF_CULPRIT
        state = self._states[rank]
        cause = cause or (state.state if state.state in _DESCRIPTIONS else Cause.NOT_CALLING)
        problem = problem or _DESCRIPTIONS[cause]
        if state.activity and cause != Cause.DEADLOCK:
            problem += _last_seen(state)
        if not state.node:
            return Culprit(rank, "", 0, str(cause), f"rank {rank} {problem}")
        detail = str(Error.about(rank, state.node, state.pid, cause, problem))
        return Culprit(rank, state.node, state.pid, str(cause), detail)


def describe(wait: Wait) -> str:
    if wait.collective:
        return f"{wait.operation} {wait.collective}"
    return f"{wait.operation} ({wait.detail})" if wait.detail else wait.operation


def _is_last(wait: Wait, activity: Activity) -> bool:
    """Whether the rank has not moved on. Its page drops old waits, but does not list creates."""
    return wait.operation != _CREATE or all(op.operation == _CREATE for op in activity.history[-1:])


def _last_seen(state: RankState) -> str:
    assert state.activity is not None
    if waits := [wait for wait in state.activity.waits if _is_last(wait, state.activity)]:
        wait = waits[-1]
        how = "was waiting in" if wait.lapsed is None else "last timed out in"
        return f"; it {how} {describe(wait)}"
    if not state.activity.history:
        return "; it has started no operation"
    last = state.activity.history[-1]
    what = f"{last.operation} {last.tag}" if last.operation in _COLLECTIVES else last.operation
    peer = f" with rank {last.peer}" if last.peer >= 0 else ""
    if last.operation in ("send", "recv"):
        peer += f" and tag {last.tag}" if peer else f" with tag {last.tag}"
    failed = ", which failed" if last.outcome == "failed" else ""
    return f"; its last operation was {what}{peer}, {last.seconds_ago:.1f} s ago{failed}"


def _timeout(culprits: tuple[Culprit, ...], text: str, *, is_complete: bool = False) -> Timeout:
    """Names only the ranks that share the most severe cause, so that `cause` is true of each."""
    first = culprits[0]
    ranks = [culprit.rank for culprit in culprits if culprit.cause == first.cause][:MAX_RANKS]
    parts = [text]
    if not is_complete:
        parts.append(first.detail)
        if len(ranks) > 1:
            parts.append(f"the same goes for {name_ranks(ranks[1:])}")
    message = "; ".join(filter(None, parts))
    return Timeout(message, cause=first.cause, ranks=ranks, node=first.node, pid=first.pid or None)
