"""The back end for torch.distributed. Importing this package registers it as "ranklink"."""

import atexit
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ranklink._lifecycle import leave, process_exit
from ranklink.errors import InvalidArgument
from ranklink.group import Group
from ranklink.torch import _errors, _futures, _joining
from ranklink.torch._process_group import BACKEND, ProcessGroup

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


def _create(options: Any, _backend_options: object) -> ProcessGroup:
    seconds = options.timeout / timedelta(seconds=1)
    with _errors.translated:
        if isinstance(dist.group.WORLD, ProcessGroup):
            made = group().new_group(options.global_ranks_in_group, options.group_id)
            sends_indices = dist.group.WORLD.sends_indices
        else:
            label = options.group_id if dist.is_initialized() else ""
            made, sends_indices = _joining.join(
                options.store, options.group_rank, options.group_size, seconds, label
            )
            process_exit.when_a_worker_ends(_stop)
    return ProcessGroup(made, seconds, sends_indices=sends_indices)


@atexit.register
def _stop() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    try:
        for each in dist.distributed_c10d._world.pg_map:
            if isinstance(each, ProcessGroup) and not process_exit.ending_failure():
                each.start_queued()
    finally:
        leave.leave_all()
        _futures.join_all()


dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=["cpu"])
