"""Extends the functions of PyTorch that know only its own back ends. Other groups see no change."""

from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ranklink.torch._groups.process_group import ProcessGroup
from ranklink.torch._version import VERSION

_c10d = dist.distributed_c10d
# Dropping it would drop its kernels.
_functional = torch.library.Library("_c10d_functional", "IMPL")


def apply() -> None:
    _replace("_register_builtin_comm_hook", _register_builtin_comm_hook, DistributedDataParallel)
    _add_kernel("all_gather_into_tensor_out", _all_gather)
    _add_kernel("reduce_scatter_tensor_out", _reduce_scatter)
    _replace("_get_split_source", _get_split_source, _c10d)
    if VERSION < (2, 14):
        _replace("monitored_barrier", _monitored_barrier, dist, _c10d)
        _replace("_set_pg_timeout", _set_pg_timeout, _c10d)
    if VERSION < (2, 16):
        _replace("split_group", _split_group, dist, _c10d)
    if hasattr(_c10d, "_shutdown_backend"):
        _replace("_shutdown_backend", _shutdown_backend, _c10d)
    if VERSION < (2, 12):
        from torch._dynamo.variables.distributed import ProcessGroupVariable

        is_own = ProcessGroupVariable.is_process_group
        ProcessGroupVariable.is_process_group = staticmethod(
            lambda value: type(value) is ProcessGroup or is_own(value)
        )


@cache
def apply_for_other_backends() -> None:
    from torch.distributed._functional_collectives import traceable_collective_remaps as remaps

    original = dist.batch_isend_irecv
    _replace("batch_isend_irecv", _batch_isend_irecv, dist, _c10d)
    # torch.compile knows the function by its identity.
    if original in remaps:
        remaps[dist.batch_isend_irecv] = remaps[original]


def _replace(name: str, replacement: Callable[..., Any], *owners: object) -> None:
    """`replacement` takes the original call, ready to be made, and then its arguments."""
    original = getattr(owners[0], name)

    @wraps(original)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        return replacement(partial(original, *arguments, **keywords), *arguments, **keywords)

    for owner in owners:
        setattr(owner, name, patched)


def _ours(group: object) -> ProcessGroup | None:
    group = dist.group.WORLD if group is None else group
    return group if isinstance(group, ProcessGroup) else None


def _batch_isend_irecv(original: Callable[[], Any], p2p_op_list: Any) -> Any:
    """PyTorch batches only in its own class of group, and NCCL can deadlock without that."""
    group = _ours(p2p_op_list[0].group) if isinstance(p2p_op_list, list) and p2p_op_list else None
    if not (group and group.others.serves(device := p2p_op_list[0].tensor.device)):
        return original()
    if not getattr(group._get_backend(device), "supports_coalescing", device.type == "cuda"):
        return original()
    with _c10d._coalescing_manager(group, device, async_ops=True) as batch:
        original()
    return batch.works


def _register_builtin_comm_hook(
    original: Callable[[], None], model: Any, comm_hook_type: Any
) -> None:
    """The C++ hook cannot read a future that Python has made. The Python hook does the same."""
    if comm_hook_type != dist.BuiltinCommHookType.FP16_COMPRESS or not _ours(model.process_group):
        return original()
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model.logger._set_comm_hook_name(str(comm_hook_type))
    dist._register_comm_hook(model.reducer, model.process_group, fp16_compress_hook)
    return None


def _add_kernel(name: str, start: Callable[..., Any]) -> None:
    """PyTorch's kernel for such an operator calls a method that a Python group cannot override."""
    if not hasattr(torch.ops._c10d_functional, name):
        return
    operator = getattr(torch.ops._c10d_functional, name).default

    def kernel(*arguments: Any, out: Any) -> Any:
        group = arguments[-1]
        group = _c10d._resolve_process_group(group) if isinstance(group, str) else group
        if not isinstance(group, ProcessGroup) or group.others.serves(out.device):
            own = torch.DispatchKey.CompositeExplicitAutograd
            return operator._op_dk(own, *arguments, out=out)
        start(group, out, *arguments[:-2]).register()
        return out

    # This key covers every type of device, and comes before the key of PyTorch's own kernel.
    _functional.impl(name, kernel, "CompositeExplicitAutogradNonFunctional")


def _all_gather(group: Any, out: Any, part: Any) -> Any:
    return group.all_gather_single(out, part)


def _reduce_scatter(group: Any, out: Any, whole: Any, op: str) -> Any:
    options = dist.ReduceScatterOptions()
    options.reduceOp = getattr(dist.ReduceOp, op.upper())
    return group.reduce_scatter_single(out, whole, options)


def _monitored_barrier(
    original: Callable[[], None],
    group: Any = None,
    timeout: Any = None,
    wait_all_ranks: bool = False,
) -> None:
    if not (ours := _ours(group)):
        return original()
    timeout = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
    return ours.monitored_barrier(timeout, wait_all_ranks)


def _set_pg_timeout(original: Callable[[], None], timeout: timedelta, group: Any = None) -> None:
    return ours.set_timeout(timeout) if (ours := _ours(group)) else original()


def _split_group(
    original: Callable[[], Any],
    parent_pg: Any = None,
    split_ranks: Any = None,
    timeout: timedelta | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """PyTorch splits only a group that is bound to an accelerator."""
    parent = _ours(parent_pg)
    if not (parent and split_ranks):
        return original()
    mine = next((ranks for ranks in split_ranks if parent.rank() in ranks), None)
    return mine and dist.new_group(
        [dist.get_global_rank(parent, rank) for rank in mine],
        timeout,
        backend or dist.get_backend(parent),
        pg_options,
        use_local_synchronization=True,
        group_desc=group_desc,
    )


def _get_split_source(original: Callable[[], Any], pg: Any) -> Any:
    """PyTorch would ask a bound default group to split itself into a group of any back end."""
    return None if isinstance(pg, ProcessGroup) else original()


def _shutdown_backend(original: Callable[[], None], pg: Any) -> None:
    """PyTorch 2.6 shuts down only NCCL."""
    return pg.shutdown() if isinstance(pg, ProcessGroup) else original()
