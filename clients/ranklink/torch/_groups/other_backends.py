"""The other back ends of a group such as "cpu:ranklink,cuda:nccl".

When a back end returns a whole process group, PyTorch drops the rest and says nothing. So they are
made here, in a process group of PyTorch's own, which gets the calls for their devices.
"""

import inspect
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Self

import torch
import torch.distributed as dist

from _ranklink_torch import BACKEND

_c10d = dist.distributed_c10d


@dataclass(frozen=True)
class OtherBackends:
    devices: dict[str, str]
    """The back end's name for every type of device that the group has, ours too."""
    group: Any = None
    """None if every device is ours."""

    def serves(self, device: Any) -> bool:
        return self.devices.get(device.type, BACKEND) != BACKEND

    @classmethod
    def of_group_being_made(cls, options: Any) -> Self:
        asked = _request()
        devices = dict(asked["backend_config"].get_device_backend_map())
        rest = ",".join(f"{kind}:{name}" for kind, name in devices.items() if name != BACKEND)
        if not rest:
            return cls(devices)
        device = asked["device_id"]
        group, _ = _c10d._new_process_group_helper(
            options.group_size,
            options.group_rank,
            options.global_ranks_in_group,
            dist.Backend(rest),
            options.store,
            f"{options.group_id}/others",
            asked["backend_options"],
            options.timeout,
            device_id=device if device and cls(devices).serves(device) else None,
        )
        _hide(group)
        return cls(devices, group)

    def backends(self) -> list[tuple[Any, Any, Any]]:
        """The arguments of `_register_backend` for each."""
        kinds = dist.Backend.backend_type_map
        return [
            (device, kinds[name], self.group._get_backend(device))
            for kind, name in self.devices.items()
            if self.serves(device := torch.device(kind))
        ]

    def split(
        self, ranks: Any, timeout: Any, options: object, name: str, device_types: Any
    ) -> Self:
        """Every rank of the group must call it, since NCCL splits collectively."""
        kept = [each.type for each in device_types] if device_types else self.devices
        devices = {kind: self.devices[kind] for kind in kept}
        if set(devices.values()) == {BACKEND}:
            return type(self)(devices)
        return type(self)(devices, self.group.split_group(ranks, timeout, options, name))

    def set_timeout(self, timeout: timedelta) -> None:
        for *_, backend in self.backends():
            backend._set_default_timeout(timeout)

    def end(self, how: Literal["shutdown", "abort"]) -> None:
        # PyTorch 2.6 has neither method, and ends a back end when it is freed.
        if method := getattr(self.group, how, None):
            method()


def _request() -> dict[str, Any]:
    """PyTorch does not tell a back end what else the group has, so this reads its frame."""
    frame = inspect.currentframe()
    while frame and "backend_config" not in frame.f_locals:
        frame = frame.f_back
    assert frame, "PyTorch makes back ends only in _new_process_group_helper"
    return dict(frame.f_locals)


def _hide(group: Any) -> None:
    """Takes a group out of PyTorch's tables, which its owner is in."""
    world = _c10d._world
    _c10d._unregister_process_group(world.pg_names.pop(group))
    for table in (world.pg_map, world.pg_backend_config, world.pg_to_tag, world.pg_group_ranks):
        table.pop(group, None)
    for groups in world.tags_to_pg.values():
        if group in groups:
            groups.remove(group)
