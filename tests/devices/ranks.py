"""Starts ranks that have a simulated accelerator."""

import atexit
import inspect
import os
import sys

from tests.devices import accelerator
from tests.tools.ranks import Launcher

# These take seconds, so a single fork server imports them for all ranks.
FORKED = {
    "preload": ("torch._dynamo", "ranklink.torch", "tests.devices.accelerator.device_module"),
    "OMP_NUM_THREADS": 1,
    "TORCHINDUCTOR_COMPILE_THREADS": 1,
}


class DeviceLauncher(Launcher):
    def start(self, function, size=2, *, setup=accelerator.install, teardown=False, **options):
        """Each rank calls `setup()` before it joins.

        One that returns goes through the whole of the interpreter's exit only with `teardown`.
        """
        if not (teardown or inspect.signature(function).parameters):
            function = _without_teardown(function)
        return super().start(_AfterSetup(setup, function), size, **FORKED | options)


class _AfterSetup:
    """Unpickles as `function`, and calls `setup` on the way."""

    def __init__(self, setup, function):
        self._arguments = setup, function

    def __reduce__(self):
        return _set_up, self._arguments


def _set_up(setup, function):
    setup()
    return function


def _without_teardown(function):
    """Freeing PyTorch's modules takes most of a second, which is more than most tests do."""

    def leave():
        atexit.unregister(leave)
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)

    def main():
        result = function()
        atexit.register(leave)
        return result

    return main
