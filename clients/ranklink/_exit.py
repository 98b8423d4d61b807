"""What runs when a rank's process ends without closing its groups."""

import sys
from collections.abc import Callable

from ranklink import _faults


def ending_failure() -> BaseException | None:
    """What this process is ending with, if it has failed."""
    # A multiprocessing worker's exception is still in flight.
    if _faults.is_failure(raised := sys.exception()):
        # PyTorch's workers turn an error into sys.exit(1).
        return (raised.__context__ or raised) if isinstance(raised, SystemExit) else raised
    # In a terminal, the last exception is one that the user has seen and moved on from.
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def when_a_worker_ends(action: Callable[[], None]) -> None:
    """A forked multiprocessing worker skips atexit. As there, the last action runs first."""
    if (util := sys.modules.get("multiprocessing.util")) and util.process.parent_process():
        util.Finalize(None, action, exitpriority=0)
