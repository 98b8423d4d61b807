"""The thread on which a group hears from the daemon and does what no caller waits for."""

import asyncio
import selectors
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from ranklink._async.steps import Signal, Steps, run_async
from ranklink.errors import Error, StaleHandle

T = TypeVar("T")


class Job(Generic[T]):
    """Steps that run in the background."""

    def __init__(self) -> None:
        self.finished = Signal()
        self._outcome: T | Error = StaleHandle("the group is closed")

    def result(self) -> T:
        if isinstance(self._outcome, Error):
            raise self._outcome.reworded(str(self._outcome))
        return self._outcome

    async def run(self, steps: Steps[T]) -> None:
        try:
            self._outcome = await run_async(steps)
        except Error as error:
            self._outcome = error


class Background:
    def __init__(self) -> None:
        # An epoll set is shared with forked children, which could then change it.
        self.loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self.is_stopped = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._run, name="ranklink-events", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        self.loop.run_forever()
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(self._tasks.copy()))
        self.loop.close()

    def call(self, action: Callable[..., object], *arguments: Any) -> bool:
        """False if the thread has stopped."""
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(action, *arguments)
            return True
        return False

    def start(self, steps: Steps[T]) -> Job[T]:
        job = Job[T]()

        def spawn() -> None:
            task = self.loop.create_task(job.run(steps))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: job.finished.set())

        if not self.call(spawn):
            job.finished.set()
        return job

    def stop(self) -> None:
        self.is_stopped = True
        self.call(self.loop.stop)
        self._thread.join()
