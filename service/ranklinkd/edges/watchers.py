"""Those who watch events. Each has a bounded queue, so a slow one holds nothing up."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from ranklink.v1.node_pb2 import WatchEventsResponse
from ranklinkd import codec
from ranklinkd.core import nic_news
from ranklinkd.core.effects import Announce
from ranklinkd.core.reports import Happening
from ranklinkd.core.values import Inventory, Viewer
from ranklinkd.edges.driver import Driver
from ranklinkd.edges.nics import Nics

_MOST_QUEUED = 4096
_MOST_PER_RESPONSE = 256


class Watcher:
    def __init__(self, viewer: Viewer, job: str) -> None:
        self._viewer = viewer
        self._job = job
        self._queue: deque[tuple[float, Happening]] = deque(maxlen=_MOST_QUEUED)
        self._dropped = 0
        self._has_news = asyncio.Event()
        self._is_over = False

    def offer(self, news: Announce) -> None:
        happening = news.happening
        is_visible = (
            self._viewer.sees(news.uids, happening.generation)
            if happening.job
            else self._viewer.uid is not None
        )
        if is_visible and self._job in ("", happening.job):
            self._dropped += len(self._queue) == _MOST_QUEUED
            self._queue.append((time.time(), happening))
            self._has_news.set()

    def end(self) -> None:
        self._is_over = True
        self._has_news.set()

    async def next(self) -> WatchEventsResponse | None:
        """None once the daemon is stopping and every event has been taken."""
        while not self._queue:
            if self._is_over:
                return None
            self._has_news.clear()
            await self._has_news.wait()
        response = WatchEventsResponse(dropped=self._dropped)
        self._dropped = 0
        for _ in range(min(len(self._queue), _MOST_PER_RESPONSE)):
            when, happening = self._queue.popleft()
            response.events.add(time=when, **codec.encode(happening))
        return response


class Watchers:
    def __init__(self, driver: Driver, nics: Nics) -> None:
        self._watchers: set[Watcher] = set()
        driver.on(Announce, self._announce)
        nics.on_change(self._on_nics)
        driver.stopped.add_done_callback(lambda _: self._end())

    def _end(self) -> None:
        for watcher in self._watchers:
            watcher.end()

    def _on_nics(self, before: Inventory, after: Inventory) -> None:
        for happening in nic_news.between(before, after):
            self._announce(Announce(happening, frozenset()))

    def _announce(self, news: Announce) -> None:
        for watcher in self._watchers:
            watcher.offer(news)

    @contextmanager
    def watch(self, viewer: Viewer, job: str) -> Iterator[Watcher]:
        watcher = Watcher(viewer, job)
        self._watchers.add(watcher)
        try:
            yield watcher
        finally:
            self._watchers.remove(watcher)
