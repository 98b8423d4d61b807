"""The threads that complete futures, and so run their callbacks."""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

_threads: set[threading.Thread] = set()
_lines: set["Line"] = set()


def start(action: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        action()
        _threads.discard(thread)

    # Python would wait for any other kind before the groups are closed.
    thread = threading.Thread(target=run, name="ranklink-futures", daemon=True)
    _threads.add(thread)
    thread.start()
    return thread


def join_all() -> None:
    for line in _lines.copy():
        line.close()
    for thread in _threads.copy():
        thread.join()


class Line:
    """Completes a group's collectives in order, so that callbacks can start more in one order."""

    def __init__(self) -> None:
        self._actions: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._unfinished = 0

    def is_clear(self) -> bool:
        """Whether nothing that was submitted comes before what the caller does next."""
        if not self._unfinished or (thread := self._thread) is None:
            return True
        # A forked child does not have the thread.
        return thread is threading.current_thread() or not thread.is_alive()

    def submit(self, action: Callable[[], None]) -> None:
        # A callback may wait for a future that it has made, as PowerSGD's hook does.
        if threading.current_thread() is self._thread:
            action()
            return
        with self._lock:
            if self._thread is None:
                self._actions = SimpleQueue()
                self._thread = start(partial(self._serve, self._actions))
                _lines.add(self)
            self._unfinished += 1
            self._actions.put(action)

    def close(self) -> None:
        """Its thread ends after what has been submitted."""
        with self._lock:
            self._actions.put(None)
            self._thread = None
            _lines.discard(self)

    def _serve(self, actions: SimpleQueue[Callable[[], None] | None]) -> None:
        while action := actions.get():
            action()
            # It holds tensors, which must not live until the next one comes.
            del action
            with self._lock:
                self._unfinished -= 1
