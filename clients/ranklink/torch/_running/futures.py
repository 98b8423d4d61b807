"""The threads that complete futures, and so run their callbacks."""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

_threads: set[threading.Thread] = set()
_callback_threads: set["CallbackThread"] = set()


def start(action: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        action()
        _threads.discard(thread)

    # At exit, Python would wait for a non-daemon thread before the groups are closed.
    thread = threading.Thread(target=run, name="ranklink-futures", daemon=True)
    _threads.add(thread)
    thread.start()
    return thread


def join_all() -> None:
    for each in _callback_threads.copy():
        each.close()
    for thread in _threads.copy():
        thread.join()


class CallbackThread:
    """Completes a group's futures in turn, so their callbacks run in one order everywhere."""

    def __init__(self) -> None:
        self._actions: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._unfinished = 0

    def is_idle(self) -> bool:
        """Whether the caller may start a collective without overtaking a submitted action."""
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
                _callback_threads.add(self)
            self._unfinished += 1
            self._actions.put(action)

    def close(self) -> None:
        """The thread ends after the actions that have been submitted."""
        with self._lock:
            self._actions.put(None)
            self._thread = None
            _callback_threads.discard(self)

    def _serve(self, actions: SimpleQueue[Callable[[], None] | None]) -> None:
        while action := actions.get():
            action()
            # The action holds tensors, which must not stay alive until the next action comes.
            del action
            with self._lock:
                self._unfinished -= 1
