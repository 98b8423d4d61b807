"""Registers the back end's name with PyTorch, which calls this through an entry point.

It can run inside every `import torch`, so it imports the back end only when a group is made. It
lies outside the package, so that a later `import ranklink` still loads the whole library.
"""

import atexit
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from typing import Any

BACKEND = "ranklink"
SECRET_VARIABLE = "RANKLINK_TORCH_SECRET"

after_stop: list[Callable[[], None]] = []
"""Exit handlers that run once the back end has stopped."""


class _HiddenPlugins(dict[str, object]):
    """PyTorch's table of back ends, in which ours can be looked up but is not listed.

    Before 2.14, a listed plug-in changes the default back end of groups such as "cpu:gloo". That
    must not happen to a program that only has ranklink installed.
    """

    def __init__(self, plugin: object) -> None:
        self._plugin = plugin

    def __contains__(self, name: object) -> bool:
        return name == BACKEND.upper() or super().__contains__(name)

    def __missing__(self, name: str) -> object:
        if name != BACKEND.upper():
            raise KeyError(name)
        return self._plugin


class _DeviceTypes(Sequence[str]):
    """Gloo's types and the accelerator's, whose plug-in may be loaded after this one."""

    def _find(self) -> list[str]:
        import torch

        gloo = torch.distributed.Backend.backend_capability["gloo"]
        return [*dict.fromkeys([*gloo, torch._C._get_accelerator().type])]

    def __getitem__(self, index: Any) -> Any:
        return self._find()[index]

    def __len__(self) -> int:
        return len(self._find())


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or BACKEND.upper() in dist.Backend._plugins:
        return
    dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=["cpu"])
    # Passing the accelerator above would make ours its default back end, in place of its own.
    dist.Backend.backend_capability[BACKEND] = _DeviceTypes()
    if len(dist.Backend._plugins) == 1:
        dist.Backend._plugins = _HiddenPlugins(dist.Backend._plugins[BACKEND.upper()])
    if os.environ.get(SECRET_VARIABLE) or os.environ.get("RANKLINK_REPLACE"):
        init = _without_store(dist.init_process_group)
        dist.init_process_group = dist.distributed_c10d.init_process_group = init


def _without_store(original: Any) -> Any:
    """PyTorch meets the other ranks in its store before it calls a back end."""

    @wraps(original)
    def init(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        if BACKEND not in str(given.get("backend")).lower():
            return original(**given)
        return import_module("ranklink.torch")._init_without_store(original, given)

    return init


@atexit.register
def _stop() -> None:
    """Registered this early so that the program's own exit handlers can still use its groups."""
    try:
        if backend := sys.modules.get("ranklink.torch"):
            backend._stop()
    finally:
        for handler in after_stop:
            handler()


def _create(options: Any, _backend_options: object) -> object:
    return import_module("ranklink.torch")._create(options)
