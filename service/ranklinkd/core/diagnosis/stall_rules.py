"""Decides from a diagnosis whether a job has stalled, or is only slow or busy."""

import math

from ranklink.errors import Cause
from ranklinkd.core.records.activity import RUNNING, Activity, RankState
from ranklinkd.core.records.messages import Verdict
from ranklinkd.core.records.reports import Diagnosis
from ranklinkd.core.wording import MAX_RANKS
from ranklinkd.core.work import Steps, chunks


def idle_seconds(activity: Activity | None) -> float:
    """Since the rank last moved a byte, started an operation or began to wait."""
    if activity is None:
        return math.inf
    ages = [done.seconds_ago for done in activity.history[-1:]]
    ages += [wait.stalled or 0.0 for wait in activity.waits if wait.lapsed is None]
    return min([*ages, math.inf if activity.quiet is None else activity.quiet])


def judge(diagnosis: Diagnosis, stall_after: float, stall_id: str) -> Steps[Verdict]:
    idle: dict[int, float] = {}
    for states in chunks(diagnosis.ranks):
        idle.update((s.rank, idle_seconds(s.activity)) for s in states if s.state == RUNNING)
        yield
    job_idle = min(idle.values(), default=0.0)
    is_cycle_idle = all(idle.get(rank, 0.0) >= stall_after for rank in diagnosis.cycle)
    # While any rank moves, one that is not calling may just have other work to finish first.
    certain = {Cause.FROZEN, Cause.LINK_DOWN, *[Cause.DEADLOCK] * is_cycle_idle}
    culprits = tuple(c for c in diagnosis.culprits if job_idle >= stall_after or c.cause in certain)
    blamed = {culprit.rank for culprit in culprits}
    best: list[RankState] = []
    for states in chunks(diagnosis.ranks if culprits else ()):
        best += (s for s in states if idle.get(s.rank, 0.0) >= stall_after and _is_waiting(s))
        best = sorted(best, key=lambda state: _unfitness(state, blamed))[:1]
        yield
    if not best:
        retry = stall_after - job_idle if job_idle < stall_after else stall_after
        return Verdict(diagnosis.generation, seconds=retry)
    return Verdict(diagnosis.generation, stall_id, culprits[:MAX_RANKS], best[0].rank, stall_after)


def _is_waiting(state: RankState) -> bool:
    return bool(state.activity and any(wait.lapsed is None for wait in state.activity.waits))


def _unfitness(state: RankState, blamed: set[int]) -> tuple[bool, bool]:
    """Of a rank to be watched. A daemon that does not report `quiet` is too old to watch it."""
    assert state.activity is not None
    return state.activity.quiet is None, blamed.isdisjoint(state.waiting_for)
