"""What runs when a rank's process ends without closing its groups."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from ranklink._base import faults

# A failed worker's threads may be waiting for peers, which in turn wait to hear of the failure.
_GRACE_AFTER_FAILURE = 5.0


@dataclass
class _Worker:
    actions: list[Callable[[], None]] = field(default_factory=list)
    failure: BaseException | None = None


_worker = _Worker()


def ending_failure() -> BaseException | None:
    """The exception that this process is ending with, if it has failed."""
    if _worker.failure:
        return _worker.failure
    # A multiprocessing worker's exception is still in flight.
    if faults.is_failure(raised := sys.exception()):
        # PyTorch's workers turn an error into sys.exit(1).
        return (raised.__context__ or raised) if isinstance(raised, SystemExit) else raised
    # In a terminal, the last exception is one that the user has seen and moved on from.
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def when_a_worker_ends(action: Callable[[], None]) -> None:
    """Does what atexit would for a forked multiprocessing worker. The last action runs first."""
    if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
        is_first = not _worker.actions
        _worker.actions.append(action)
        if is_first:
            end_once = util.Finalize(None, _end_worker, exitpriority=0)
            # Newer releases of Python run finalizers only after waiting for threads. This hook
            # comes before that wait, and refuses new entries once the wait has begun.
            with suppress(RuntimeError):
                threading._register_atexit(end_once)  # type: ignore[attr-defined]
            # A thread may get here after the worker's finalizers have run.
            if util.is_exiting() and not _is_main_thread():
                end_once()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _end_worker() -> None:
    """Unlike atexit, this comes before Python waits for threads, which may be using a group."""
    if _is_main_thread():
        _worker.failure = ending_failure() or _failed_status()
    if _other_thread() or not _is_main_thread():
        threading.Thread(target=_act_after_other_threads, name="ranklink-exit").start()
    else:
        _act()


def _failed_status() -> SystemExit | None:
    """Newer releases of Python have dropped the worker's exception, and keep only its status."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "multiprocessing.process":
            status = frame.f_locals.get("exitcode")
            return SystemExit(status) if status else None
    return None


def _other_thread() -> threading.Thread | None:
    """Another thread that keeps the process alive, if there is one."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return next((each for each in others if each.is_alive() and not each.daemon), None)


def _act_after_other_threads() -> None:
    deadline = time.monotonic() + _GRACE_AFTER_FAILURE
    while thread := _other_thread():
        thread.join(max(deadline - time.monotonic(), 0) if _worker.failure else None)
        if thread.is_alive():
            break
    _act()


def _act() -> None:
    with ExitStack() as stack:
        for action in _worker.actions:
            stack.callback(action)


def _forget_parent() -> None:
    _worker.actions, _worker.failure = [], None


os.register_at_fork(after_in_child=_forget_parent)
