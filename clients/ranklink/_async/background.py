"""The thread on which a rank reads from its daemon, and does the work that no caller waits for."""

import asyncio
import selectors
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ranklink._async.steps import Steps, run_async
from ranklink.errors import Error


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

    def start(self, steps: Steps[None]) -> None:
        """Runs the steps on the thread. Nobody waits for them, so an Error just ends them."""
        self.call(self._start, steps)

    def _start(self, steps: Steps[None]) -> None:
        async def run() -> None:
            with suppress(Error):
                await run_async(steps)

        self._tasks.add(task := self.loop.create_task(run()))
        task.add_done_callback(self._tasks.discard)

    def stop(self) -> None:
        self.is_stopped = True
        self.call(self.loop.stop)
        self._thread.join()
