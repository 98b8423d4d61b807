"""Looks at ranks' processes for the core, and watches those that have no session yet."""

import asyncio
import os

from ranklinkd.core.records.activity import Observation
from ranklinkd.core.records.effects import Examine, Unwatch, Watch
from ranklinkd.core.records.events import Examined, ProcessEnded
from ranklinkd.edges import cgroups, proc
from ranklinkd.edges.attach import Attach
from ranklinkd.edges.driver import Driver
from ranklinkd.edges.goodbyes import Goodbyes

_SHORTAGE_PAUSE = 1.0


class Processes:
    def __init__(self, driver: Driver, attach: Attach, goodbyes: Goodbyes) -> None:
        self._driver = driver
        self._attach = attach
        self._goodbyes = goodbyes
        self._loop = asyncio.get_running_loop()
        self._watched: dict[tuple[str, int], int | asyncio.TimerHandle] = {}
        driver.on(Examine, self._examine)
        driver.on(Watch, self._watch)
        driver.on(Unwatch, lambda it: self._unwatch(it.generation, it.rank))

    def close(self) -> None:
        for key in list(self._watched):
            self._unwatch(*key)

    def _examine(self, examine: Examine) -> None:
        observations = {
            rank: Observation(
                proc.is_stopped(pid) or cgroups.is_frozen(pid),
                None if session is None else self._attach.activity(session),
            )
            for rank, (pid, session) in examine.ranks.items()
        }
        self._driver.submit(Examined(examine.number, observations))

    def _watch(self, watch: Watch) -> None:
        key, member = (watch.generation, watch.rank), watch.member
        self._watched.pop(key, None)
        if goodbye := self._goodbyes.take(*key):
            self._driver.submit(ProcessEnded(*key, goodbye))
            return
        if not member.pid:
            return
        try:
            process = os.pidfd_open(member.pid)
        except (ProcessLookupError, OverflowError):
            self._on_ended(*key)
            return
        except OSError:
            self._watched[key] = self._loop.call_later(_SHORTAGE_PAUSE, self._watch, watch)
            return
        self._watched[key] = process
        self._loop.add_reader(process, self._on_ended, *key)
        started = proc.start_time(member.pid)
        if started and member.started and started != member.started:
            self._on_ended(*key)

    def _on_ended(self, generation: str, rank: int) -> None:
        self._unwatch(generation, rank)
        self._driver.submit(ProcessEnded(generation, rank, self._goodbyes.take(generation, rank)))

    def _unwatch(self, generation: str, rank: int) -> None:
        watched = self._watched.pop((generation, rank), None)
        if isinstance(watched, int):
            self._loop.remove_reader(watched)
            os.close(watched)
        elif watched:
            watched.cancel()
