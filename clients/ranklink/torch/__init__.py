"""The back end "ranklink" of torch.distributed. PyTorch finds it with no import."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ranklink import _torch_entry
from ranklink._lifecycle import leave, process_exit
from ranklink._torch_entry import BACKEND
from ranklink.errors import InvalidArgument
from ranklink.group import Group
from ranklink.torch import _errors, _patches
from ranklink.torch._groups import joining, leaving
from ranklink.torch._groups.other_backends import OtherBackends
from ranklink.torch._groups.process_group import ProcessGroup
from ranklink.torch._running import futures

__all__ = ["group"]


def group(process_group: object = None) -> Group:
    """Returns the `Group` beneath a process group, or beneath the default one.

    Use it for channels and regions. Raises InvalidArgument if the back end is not "ranklink".
    """
    found = dist.group.WORLD if process_group is None else process_group
    if not isinstance(found, ProcessGroup):
        expected = f"a group from init_process_group or new_group with the back end {BACKEND!r}"
        raise InvalidArgument.of("ranklink.torch.group", "process_group", found, expected)
    return found.group


def _create(options: Any) -> ProcessGroup:
    seconds = options.timeout / timedelta(seconds=1)
    world, ranks, name = dist.group.WORLD, options.global_ranks_in_group, options.group_id
    with _errors.translated:
        if isinstance(world, ProcessGroup) and ranks:
            made, has_first_release = world.subgroup(ranks, name), world.has_first_release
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


_torch_entry.register()
_patches.apply()
