"""Looks at ranks' processes for the core, and watches those that have no session yet."""

import asyncio
import os

from ranklinkd.core.activity import Observation
from ranklinkd.core.effects import Examine, Unwatch, Watch
from ranklinkd.core.events import Examined, ProcessEnded
from ranklinkd.edges import proc
from ranklinkd.edges.attach import Attach
from ranklinkd.edges.driver import Driver

_SHORTAGE_PAUSE = 1.0


class Processes:
    def __init__(self, driver: Driver, attach: Attach) -> None:
        self._driver = driver
        self._attach = attach
        self._loop = asyncio.get_running_loop()
        self._watched: dict[ProcessEnded, int | asyncio.TimerHandle] = {}
        driver.on(Examine, self._examine)
        driver.on(Watch, self._watch)
        driver.on(Unwatch, lambda it: self._unwatch(ProcessEnded(it.generation, it.rank)))

    def close(self) -> None:
        for ended in list(self._watched):
            self._unwatch(ended)

    def _examine(self, examine: Examine) -> None:
        observations = {
            rank: Observation(
                proc.is_stopped(pid), None if session is None else self._attach.activity(session)
            )
            for rank, (pid, session) in examine.ranks.items()
        }
        self._driver.submit(Examined(examine.number, observations))

    def _watch(self, watch: Watch) -> None:
        ended, member = ProcessEnded(watch.generation, watch.rank), watch.member
        try:
            process = os.pidfd_open(member.pid)
        except (ProcessLookupError, OverflowError):
            self._watched.pop(ended, None)
            self._driver.submit(ended)
            return
        except OSError:
            self._watched[ended] = self._loop.call_later(_SHORTAGE_PAUSE, self._watch, watch)
            return
        self._watched[ended] = process
        self._loop.add_reader(process, self._driver.submit, ended)
        started = proc.start_time(member.pid)
        if started and member.started and started != member.started:
            self._driver.submit(ended)

    def _unwatch(self, ended: ProcessEnded) -> None:
        watched = self._watched.pop(ended, None)
        if isinstance(watched, int):
            self._loop.remove_reader(watched)
            os.close(watched)
        elif watched:
            watched.cancel()
