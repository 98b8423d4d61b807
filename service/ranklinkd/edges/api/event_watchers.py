"""The callers of WatchEvents. A slow watcher loses the oldest events, and blocks nothing."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from ranklink.v1.node_pb2 import WatchEventsResponse
from ranklinkd.core.records.effects import Announce
from ranklinkd.core.records.reports import UserEvent
from ranklinkd.core.records.values import Viewer
from ranklinkd.core.work import Steps
from ranklinkd.edges.host.rdma_nics import RdmaNics
from ranklinkd.edges.runtime.runner import Runner
from ranklinkd.wire import codec

_MAX_QUEUED = 4096
_MAX_PER_RESPONSE = 256
_WOKEN_PER_TURN = 8
# gRPC holds a response until its watcher takes it.
_RESPONSE_CHARACTERS = 8 << 10


class _Feed:
    """The latest events, stored once for all watchers with the same viewer and job."""

    def __init__(self, viewer: Viewer, runner: Runner) -> None:
        self.viewer = viewer
        self.runner = runner
        self.events: deque[tuple[float, UserEvent]] = deque(maxlen=_MAX_QUEUED)
        self.count = 0
        self.watchers = 0
        self.sleepers: OrderedDict[asyncio.Event, int] = OrderedDict()
        """The waiting watchers, each with the value of `count` when it began to wait."""
        self._is_waking = False

    def offer(self, announced: Announce, timed: tuple[float, UserEvent]) -> None:
        event, viewer = announced.event, self.viewer
        if viewer.sees(announced.uids, event.generation) if event.job else viewer.uid is not None:
            self.events.append(timed)
            self.count += 1
            self.wake()

    def wake(self) -> None:
        if self.sleepers and not self._is_waking:
            self._is_waking = True
            asyncio.get_running_loop().call_soon(self._wake_some)

    def _wake_some(self) -> None:
        self._is_waking = False
        for _ in range(_WOKEN_PER_TURN):
            sleeper, seen = next(iter(self.sleepers.items()), (None, 0))
            if sleeper is None or (seen == self.count and not self.runner.stopped.done()):
                return
            del self.sleepers[sleeper]
            sleeper.set()
        self.wake()


class Watcher:
    def __init__(self, feed: _Feed) -> None:
        self._feed = feed
        self._seen = feed.count

    async def wait(self) -> bool:
        """False once the daemon is stopping and every event has been taken."""
        feed = self._feed
        while self._seen == feed.count and not feed.runner.stopped.done():
            feed.sleepers[woken := asyncio.Event()] = feed.count
            try:
                await woken.wait()
            finally:
                feed.sleepers.pop(woken, None)
        return self._seen < feed.count

    def take(self) -> Steps[bytes]:
        """Returns the next events as a serialized WatchEventsResponse."""
        feed = self._feed
        kept = min(feed.count - self._seen, len(feed.events))
        response = WatchEventsResponse(dropped=feed.count - self._seen - kept)
        self._seen, first, room = feed.count - kept, len(feed.events) - kept, _RESPONSE_CHARACTERS
        for when, event in list(islice(feed.events, first, first + _MAX_PER_RESPONSE)):
            response.events.add(time=when, **codec.encode(event))
            self._seen += 1
            room -= len(event.message) + len(event.job) + len(event.channel)
            room -= sum(len(culprit.detail) for culprit in event.culprits)
            if room <= 0:
                break
            yield
        return response.SerializeToString()


class Watchers:
    def __init__(self, runner: Runner, nics: RdmaNics) -> None:
        self._runner = runner
        self._feeds: dict[str, dict[Viewer, _Feed]] = {}
        """By job name, where "" means all jobs."""
        runner.on(Announce, self._announce)
        nics.on_change(self._on_nics)
        runner.stopped.add_done_callback(lambda _: self._end())

    def _end(self) -> None:
        for feeds in self._feeds.values():
            for feed in feeds.values():
                feed.wake()

    def _on_nics(self, changes: list[UserEvent]) -> None:
        for event in changes:
            self._announce(Announce(event, frozenset()))

    def _announce(self, announced: Announce) -> None:
        timed = time.time(), announced.event
        for job in {"", announced.event.job} & self._feeds.keys():
            for feed in self._feeds[job].values():
                feed.offer(announced, timed)

    @contextmanager
    def watch(self, viewer: Viewer, job: str) -> Iterator[Watcher]:
        feeds = self._feeds.setdefault(job, {})
        feed = feeds.setdefault(viewer, _Feed(viewer, self._runner))
        feed.watchers += 1
        try:
            yield Watcher(feed)
        finally:
            feed.watchers -= 1
            if not feed.watchers:
                del feeds[viewer]
            if not feeds:
                del self._feeds[job]
