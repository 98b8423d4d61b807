"""Follows chains of waits to their ends. A pure function of what the ranks are doing.

A wait is a link in a chain only if there is evidence that it needs its peer to make a call.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice, pairwise

from ranklink.errors import Cause, Error, Timeout
from ranklinkd.core.activity import JOINING, RUNNING, Activity, Culprit, RankState, Wait
from ranklinkd.core.wording import MOST_RANKS, name_ranks

STALL_SECONDS = 0.25
"""A wait in which a byte has moved more recently than this is making progress."""

# Ranks that wait for each other time out moments apart, and should all tell the same story.
_LAPSED_SECONDS = 3.0
_MOST_LINKS_TOLD = 8
_CREATE = "create_channel"
_MATCHING = {"send": "recv", "recv": "send", _CREATE: _CREATE}

# The gravest first.
_DEEDS: dict[str, str] = {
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
_COLLECTIVES = (
    *("barrier", "all_reduce", "reduce", "broadcast", "all_gather"),
    *("reduce_scatter", "gather", "scatter", "all_to_all"),
)
_GRAVITY = {cause: order for order, cause in enumerate(_DEEDS)}
# A rank that waits for one of these fails by itself. Until it acts on that, it is not calling.
_GONE = (Cause.DIED, Cause.NODE_LOST, Cause.LEFT)


@dataclass(frozen=True, slots=True)
class Verdict:
    culprits: tuple[Culprit, ...]
    cycle: tuple[int, ...]
    error: Error | None = None


class WaitGraph:
    def __init__(
        self,
        states: Mapping[int, RankState],
        lapsed_within: float = 0.0,
        stalled_for: float = STALL_SECONDS,
    ) -> None:
        self._states = states
        self._stalled_for = stalled_for
        self._silent = _silent_connections(states)
        self._lapsed_within = min(lapsed_within, _LAPSED_SECONDS)
        self._present = [rank for rank, s in states.items() if s.state not in _GONE]
        self._halted = [rank for rank in self._present if states[rank].state != RUNNING]
        self._absent = tuple(r for r, s in states.items() if s.state == Cause.NEVER_JOINED)
        self._behind: dict[int, tuple[int, ...]] = {}
        self._waits = {rank: self._current_waits(state) for rank, state in states.items()}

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
        peers = behind or wait.peers or self._present
        if not is_stuck and peers is not wait.peers:
            peers = self._halted  # The same answer, without a look at every rank.
        for peer in peers:
            if peer == rank or peer not in self._states:
                continue
            if self._states[peer].state != RUNNING or (
                is_stuck
                and peer not in self._silent.get(rank, ())
                and not self._is_matched(rank, wait, peer)
            ):
                yield peer

    def has_young_waits(self) -> bool:
        """Whether some wait has not been still for long enough to count."""
        activities = (state.activity for state in self._states.values() if state.activity)
        return any(self._is_moving(wait) for activity in activities for wait in activity.waits)

    def _is_moving(self, wait: Wait) -> bool:
        return wait.stalled is not None and wait.stalled < self._stalled_for

    def _is_matched(self, rank: int, wait: Wait, peer: int) -> bool:
        """Whether the peer is in the other half of the same call, so that only bytes are due."""
        return any(
            (theirs.operation, theirs.detail) == (_MATCHING.get(wait.operation), wait.detail)
            and (not theirs.peers or rank in theirs.peers)
            and theirs.lapsed is None
            for theirs in self._waits[peer]
        )

    def _cut_off(self, ranks: Iterable[int]) -> list[Culprit]:
        """The ranks that these wait for over a silent connection."""
        culprits = {}
        for rank in ranks:
            for wait in self._waits[rank]:
                near = rank
                if wait.collective and rank not in self._silent:
                    # A collective needs the other ranks' connections too.
                    near = next(iter(self._silent), rank)
                for far in self._silent.get(near, ()):
                    if wait.collective or not wait.peers or far in wait.peers:
                        culprits[far] = near
        deed = "cannot be reached: its connection to rank {} carries no packets"
        return [self._culprit(far, Cause.LINK_DOWN, deed.format(n)) for far, n in culprits.items()]

    def _ranks_behind(self, collective: int) -> tuple[int, ...]:
        """Those that have not entered it, or cannot be shown to be taking part."""
        if collective not in self._behind:
            self._behind[collective] = tuple(
                rank
                for rank in self._present
                if (state := self._states[rank]).state != RUNNING
                or (state.activity and state.activity.collectives < collective)
            )
        return self._behind[collective]

    def waiting_for(self, rank: int) -> dict[int, Wait]:
        """The ranks that hold one up, each with the call that waits for it."""
        return {peer: wait for wait in self._waits[rank] for peer in self._peers(rank, wait)}

    def first_awaited(self, rank: int) -> tuple[int, ...]:
        peers = (peer for wait in self._waits[rank] for peer in self._peers(rank, wait))
        return tuple(dict.fromkeys(islice(peers, MOST_RANKS)))

    def _explore(self, starts: Iterable[int]) -> tuple[list[int], dict[int, int | None]]:
        """The ranks at the ends of chains, and for each rank reached the one before it."""
        came_from: dict[int, int | None] = dict.fromkeys(starts)
        ends, queue, followed = [], deque(came_from), set()
        while queue:
            rank = queue.popleft()
            if not self._waits[rank] or not any(self._is_held(rank, w) for w in self._waits[rank]):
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
        return ends, came_from

    def _is_shared(self, wait: Wait) -> bool:
        """All who are stuck in one collective, or receive from any rank, await the same ranks."""
        is_wide = bool(self._ranks_behind(wait.collective)) if wait.collective else not wait.peers
        return is_wide and not wait.one_sided and not self._is_moving(wait)

    def _is_held(self, rank: int, wait: Wait) -> bool:
        return next(iter(self._peers(rank, wait)), None) is not None

    def _next(self, rank: int) -> int | None:
        return next((p for wait in self._waits[rank] for p in self._peers(rank, wait)), None)

    def _cycle_from(self, start: int, cleared: set[int]) -> tuple[int, ...]:
        path: dict[int, int] = {}
        rank: int | None = start
        while rank is not None and rank not in path and rank not in cleared:
            path[rank] = len(path)
            rank = self._next(rank)
        cleared.update(path)
        return tuple(path)[path[rank] :] if rank is not None and rank in path else ()

    def judge_job(self) -> Verdict:
        waiting = [rank for rank in self._states if self._next(rank) is not None]
        ends, came_from = self._explore(waiting)
        ends = [end for end in ends if not self._is_busy(end, came_from[end])]
        failed = [r for r, s in self._states.items() if s.state in _DEEDS and s.state != Cause.LEFT]
        culprits = [self._culprit(rank) for rank in dict.fromkeys(ends + failed)]
        if cut_off := self._cut_off(self._states):
            culprits = [each for each in culprits if each.rank not in self._silent] + cut_off
        cleared: set[int] = set()
        # A receive from any rank is not stuck while some rank is free to send.
        cycles = (self._cycle_from(rank, cleared) for rank in waiting)
        cycle = next((c for c in cycles if self._is_deadlock(c) and not self._explore(c)[0]), ())
        culprits += [self._culprit(rank, Cause.DEADLOCK) for rank in cycle]
        return Verdict(_gravest_first(culprits), cycle)

    def _is_busy(self, rank: int, waiter: int | None) -> bool:
        """Whether a rank has been in one call, which needs nobody, since its waiter got stuck."""
        if waiter is None:
            return False
        stuck = max(wait.stalled or wait.seconds for wait in self._waits[waiter])
        return any(wait.seconds + STALL_SECONDS >= stuck for wait in self._waits[rank])

    def _is_deadlock(self, cycle: tuple[int, ...]) -> bool:
        """Ranks that are all in collectives of one group only wait for each other's bytes."""
        waits = [self.waiting_for(rank)[peer] for rank, peer in pairwise((*cycle, *cycle[:1]))]
        is_one_group = len({wait.detail for wait in waits}) == 1
        return bool(cycle) and not (
            is_one_group and all(w.operation in _COLLECTIVES for w in waits)
        )

    def judge_call(self, rank: int, wait: Wait) -> Verdict:
        verdict = self._follow(rank, wait)
        if not verdict.error or wait.operation != _CREATE:
            return verdict
        # The peer may have asked for a channel that differs, given up and moved on.
        story = str(verdict.error)
        for peer in wait.peers[:_MOST_LINKS_TOLD]:
            activity = self._states[peer].activity if peer in self._states else None
            for theirs in activity.waits if activity else ():
                if (
                    theirs.operation == _CREATE
                    and rank in theirs.peers
                    and theirs.detail not in story
                ):
                    story += f"; rank {peer} has asked for another channel ({theirs.detail})"
        return replace(verdict, error=verdict.error.reworded(story))

    def _follow(self, rank: int, wait: Wait) -> Verdict:
        shown = (w for w in self._waits[rank] if w.operation == wait.operation)
        is_moving = any(map(self._is_moving, shown))
        self._waits[rank] = [replace(wait, stalled=None)]
        ends, came_from = self._explore([rank])
        if cut_off := self._cut_off(came_from):
            culprits = _gravest_first(cut_off)
            return Verdict(culprits, (), _timeout(culprits, ""))
        if self._next(rank) is None:
            return self._unfinished(wait)
        if not ends:
            cycle = self._cycle_from(rank, set())
            if (is_moving and rank in cycle) or not self._is_deadlock(cycle):
                return self._unfinished(wait)
            others_first = sorted(cycle, key=rank.__eq__)
            culprits = tuple(self._culprit(each, Cause.DEADLOCK) for each in others_first)
            story = f"deadlock: {self._tell([*cycle, cycle[0]])}"
            return Verdict(culprits, cycle, _timeout(culprits, story, told=True))
        culprits = _gravest_first(self._standing_in(end, came_from, rank) for end in ends)
        chain = [culprits[0].rank]
        while (before := came_from[chain[0]]) is not None:
            chain.insert(0, before)
        return Verdict(
            culprits, (), _timeout(culprits, self._tell(chain if wait.detail else chain[1:]))
        )

    def _unfinished(self, wait: Wait) -> Verdict:
        culprits = tuple(
            self._culprit(peer, Cause.NOT_CALLING, "is alive, but has not finished it in time")
            for peer in wait.peers
            if peer in self._states
        )
        return Verdict(culprits, (), _timeout(culprits, "") if culprits else None)

    def _standing_in(self, end: int, came_from: dict[int, int | None], asker: int) -> Culprit:
        """A Timeout's cause is never that of a PeerLost."""
        if self._states[end].state not in _GONE:
            return self._culprit(end)
        before = came_from[end]
        blamed = end if before in (None, asker) else before
        assert blamed is not None
        return self._culprit(blamed, Cause.NOT_CALLING)

    def _tell(self, chain: list[int]) -> str:
        links = [
            f"rank {rank} waits for rank {peer} in {describe(self.waiting_for(rank)[peer])}"
            for rank, peer in pairwise(chain[: _MOST_LINKS_TOLD + 1])
        ]
        return "; ".join(links + ["and so on"] * (len(chain) > _MOST_LINKS_TOLD + 1))

    def _culprit(self, rank: int, cause: str = "", deed: str = "") -> Culprit:
        state = self._states[rank]
        cause = cause or (state.state if state.state in _DEEDS else Cause.NOT_CALLING)
        deed = deed or _DEEDS[cause]
        if state.activity and cause != Cause.DEADLOCK:
            deed += _last_seen(state)
        if not state.node:
            return Culprit(rank, "", 0, str(cause), f"rank {rank} {deed}")
        detail = str(Error.about(rank, state.node, state.pid, cause, deed))
        return Culprit(rank, state.node, state.pid, str(cause), detail)


def _silent_connections(states: Mapping[int, RankState]) -> dict[int, set[int]]:
    """Between running ranks, by either end. Only an end that has sent something may know."""
    silent: dict[int, set[int]] = {}
    for rank, state in states.items():
        for peer in state.activity.silent_peers if state.activity else ():
            if peer != rank and peer in states and state.state == states[peer].state == RUNNING:
                silent.setdefault(rank, set()).add(peer)
                silent.setdefault(peer, set()).add(rank)
    return silent


def describe(wait: Wait) -> str:
    if wait.collective:
        return f"{wait.operation} {wait.collective}"
    return f"{wait.operation} ({wait.detail})" if wait.detail else wait.operation


def _is_last(wait: Wait, activity: Activity) -> bool:
    """A rank's page drops the waits that it has moved on from, but creates are not in the page."""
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


def _gravest_first(culprits: Iterable[Culprit]) -> tuple[Culprit, ...]:
    return tuple(sorted(set(culprits), key=lambda each: (_GRAVITY[each.cause], each.rank)))


def _timeout(culprits: tuple[Culprit, ...], story: str, *, told: bool = False) -> Timeout:
    """Names only the ranks that share the gravest cause, so that `cause` is true of each."""
    first = culprits[0]
    ranks = [culprit.rank for culprit in culprits if culprit.cause == first.cause][:MOST_RANKS]
    parts = [story]
    if not told:
        parts.append(first.detail)
        if len(ranks) > 1:
            parts.append(f"the same goes for {name_ranks(ranks[1:])}")
    message = "; ".join(filter(None, parts))
    return Timeout(message, cause=first.cause, ranks=ranks, node=first.node, pid=first.pid or None)
