"""The back end "ranklink" of torch.distributed. PyTorch finds it with no import."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

import _ranklink_torch
from _ranklink_torch import BACKEND
from ranklink._lifecycle import leave, process_exit
from ranklink.errors import InvalidArgument
from ranklink.group import Group
from ranklink.torch import _errors, _patches
from ranklink.torch._groups import joining, leaving, recovery
from ranklink.torch._groups.other_backends import OtherBackends
from ranklink.torch._groups.process_group import ProcessGroup
from ranklink.torch._running import futures

__all__ = ["group", "recover", "shrink"]


def group(process_group: object = None) -> Group:
    """Returns the `Group` beneath a process group, or beneath the default one.

    Use it for channels and regions. Raises InvalidArgument if the back end is not "ranklink".
    """
    return _ours("group", process_group).group


def shrink(exclude: Iterable[int] = (), *, timeout: float | None = None) -> Any:
    """Makes the survivors the default process group, as `Group.shrink` does, and returns it.

    Every other process group ends. `group().lost` lists the old numbers that are gone.
    """
    with _errors.translated:
        recovery.shrink(_ours("shrink"), exclude, timeout)
    return dist.group.WORLD


def recover(*, timeout: float | None = None) -> Any:
    """Like `shrink`, but waits for each lost rank's replacement to call `init_process_group`."""
    with _errors.translated:
        recovery.recover(_ours("recover"), timeout)
    return dist.group.WORLD


def _ours(operation: str, process_group: object = None) -> ProcessGroup:
    found = dist.group.WORLD if process_group is None else process_group
    if not isinstance(found, ProcessGroup):
        expected = f"a group from init_process_group or new_group with the back end {BACKEND!r}"
        raise InvalidArgument.of(f"ranklink.torch.{operation}", "process_group", found, expected)
    return found


def _init_without_store(init: Any, arguments: dict[str, Any]) -> None:
    with _errors.translated:
        recovery.init_without_store(init, arguments)
    process_exit.when_a_worker_ends(_stop)


def _create(options: Any) -> ProcessGroup:
    seconds = options.timeout / timedelta(seconds=1)
    world, ranks, name = dist.group.WORLD, options.global_ranks_in_group, options.group_id
    with _errors.translated:
        if isinstance(world, ProcessGroup) and ranks:
            made, has_first_release = world.subgroup(ranks, name), world.has_first_release
        elif recovery.handover.group:
            made, has_first_release = recovery.handover.group, False
        else:
            # PyTorch numbers its own groups. One that spans two jobs has a name, and no ranks.
            is_default = not dist.is_initialized() and name.isdigit()
            made, has_first_release = joining.join(
                options.store,
                options.group_rank,
                options.group_size,
                seconds,
                label="" if is_default else name,
                spans_jobs=not (is_default or ranks),
            )
            process_exit.when_a_worker_ends(_stop)
    others = OtherBackends.of_group_being_made(options)
    if others.group:
        _patches.apply_for_other_backends()
    return ProcessGroup(made, seconds, options.store, others, has_first_release=has_first_release)


def _stop() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    try:
        if not process_exit.ending_failure():
            groups = dist.distributed_c10d._world.pg_map
            ours = [each for each in groups if isinstance(each, ProcessGroup)]
            for each in ours:
                each.runner.start_queued()
            for each in ours:
                each.leave_job()
            leaving.wait_for_all()
    finally:
        leave.leave_all()
        futures.join_all()


_ranklink_torch.register()
_patches.apply()
