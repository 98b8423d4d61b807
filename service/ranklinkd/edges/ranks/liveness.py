"""Notices that the process of a rank on this node has died or is frozen.

Each Session holds an ExitWatch. A rank that has not attached again since the daemon restarted has
no session, so Liveness watches it. core/membership/jobs.py then tells the rest of the job. A dead
node is noticed in core/network/liveness.py.
"""

import asyncio
import os
from collections.abc import Callable
from functools import partial

from ranklink._linux import pidfd_open
from ranklinkd.core.records.activity import Activity, Observation
from ranklinkd.core.records.effects import ObserveRanks, UnwatchProcess, WatchProcess
from ranklinkd.core.records.events import ProcessEnded, RanksObserved
from ranklinkd.edges.host import cgroups, processes
from ranklinkd.edges.ranks.goodbyes import Goodbyes
from ranklinkd.edges.runtime.runner import Runner

_SHORTAGE_PAUSE = 1.0


class ExitWatch:
    """Calls back when a process exits. Unlike a socket, a pidfd is not kept alive by a fork."""

    def __init__(self, pid: int, on_exit: Callable[[], None]) -> None:
        """Raises OSError."""
        self._loop = asyncio.get_running_loop()
        self._pidfd = pidfd_open(pid)
        self._loop.add_reader(self._pidfd, on_exit)

    def cancel(self) -> None:
        self._loop.remove_reader(self._pidfd)
        os.close(self._pidfd)


class Liveness:
    def __init__(
        self, runner: Runner, activity_of: Callable[[int], Activity | None], goodbyes: Goodbyes
    ) -> None:
        self._runner = runner
        self._activity_of = activity_of
        self._goodbyes = goodbyes
        self._loop = asyncio.get_running_loop()
        self._watched: dict[tuple[str, int], ExitWatch | asyncio.TimerHandle] = {}
        runner.on(ObserveRanks, self._observe)
        runner.on(WatchProcess, self._watch)
        runner.on(UnwatchProcess, lambda it: self._unwatch(it.generation, it.rank))

    def close(self) -> None:
        for key in list(self._watched):
            self._unwatch(*key)

    def _observe(self, request: ObserveRanks) -> None:
        observations = {
            rank: Observation(
                processes.is_stopped(pid) or cgroups.is_frozen(pid),
                None if session is None else self._activity_of(session),
            )
            for rank, (pid, session) in request.ranks.items()
        }
        self._runner.submit(RanksObserved(request.number, observations))

    def _watch(self, watch: WatchProcess) -> None:
        key, member = (watch.generation, watch.rank), watch.member
        self._watched.pop(key, None)
        if goodbye := self._goodbyes.take(*key, member.replacement_ticket):
            self._runner.submit(ProcessEnded(*key, goodbye))
            return
        if not member.pid:
            return
        try:
            self._watched[key] = ExitWatch(member.pid, partial(self._on_ended, watch))
        except (ProcessLookupError, OverflowError):
            self._on_ended(watch)
            return
        except OSError:
            self._watched[key] = self._loop.call_later(_SHORTAGE_PAUSE, self._watch, watch)
            return
        started = processes.start_time(member.pid)
        if started and member.started and started != member.started:
            self._on_ended(watch)

    def _on_ended(self, watch: WatchProcess) -> None:
        key = watch.generation, watch.rank
        self._unwatch(*key)
        goodbye = self._goodbyes.take(*key, watch.member.replacement_ticket)
        self._runner.submit(ProcessEnded(*key, goodbye))

    def _unwatch(self, generation: str, rank: int) -> None:
        if watched := self._watched.pop((generation, rank), None):
            watched.cancel()
