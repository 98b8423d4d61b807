"""Channels between the ranks of a distributed training job. Start with `init`."""

import atexit
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from ranklink import _moved
from ranklink.errors import (
    Cause,
    Error,
    InvalidArgument,
    Mismatch,
    PeerLost,
    PermissionDenied,
    StaleHandle,
    Timeout,
    Unavailable,
)

__all__ = [
    "Cause",
    "Channel",
    "ChannelSpec",
    "Endpoint",
    "EndpointPair",
    "Error",
    "Group",
    "InvalidArgument",
    "Mismatch",
    "PeerLost",
    "PermissionDenied",
    "Plan",
    "Region",
    "RemoteRegion",
    "StaleHandle",
    "Timeout",
    "Unavailable",
    "Work",
    "aio",
    "get_group",
    "init",
]

# These can load on first use, so that `ranklink.errors` and `ranklink.v1` need no native module.
_NAMES = {
    "Channel": "channel",
    "ChannelSpec": "spec",
    "Endpoint": "endpoint",
    "EndpointPair": "pair",
    "Group": "group",
    "Plan": "plan",
    "Region": "region",
    "RemoteRegion": "channel",
    "Work": "work",
    "get_group": "group",
    "init": "group",
}
_MODULES = {*_NAMES.values(), "aio", "collectives", "rules", "v1"}

if TYPE_CHECKING:
    from ranklink import aio
    from ranklink._channels.end import RemoteRegion
    from ranklink.channel import Channel
    from ranklink.endpoint import Endpoint
    from ranklink.group import Group, get_group, init
    from ranklink.pair import EndpointPair
    from ranklink.plan import Plan
    from ranklink.region import Region
    from ranklink.spec import ChannelSpec
    from ranklink.work import Work
else:

    def __getattr__(name: str) -> object:
        if name in _NAMES:
            globals()[name] = getattr(import_module(f"ranklink.{_NAMES[name]}"), name)
            return globals()[name]
        if name in _MODULES:
            return import_module(f"ranklink.{name}")
        raise AttributeError(f"module 'ranklink' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_NAMES, *_MODULES})


def _leave_all() -> None:
    if leave := sys.modules.get("ranklink._lifecycle.leave"):
        leave.leave_all()


def _is_imported_for_a_submodule() -> bool:
    """Python imports a package before its module, in the frames of the same `import`."""
    frame = sys._getframe(1).f_back
    while frame and "importlib" in frame.f_globals.get("__name__", ""):
        if str(frame.f_locals.get("name")).startswith("ranklink."):
            return True
        frame = frame.f_back
    return False


_moved.install()
# The earliest handler runs last, so that the program's own can still use its groups.
if _torch_entry := sys.modules.get("_ranklink_torch"):
    _torch_entry.after_stop.append(_leave_all)
else:
    atexit.register(_leave_all)
# A launcher that imports ranklink and then forks must not leave each rank to load the library.
if not _is_imported_for_a_submodule():
    import_module("ranklink.aio")
