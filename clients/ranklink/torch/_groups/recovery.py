"""Puts a new default process group in place of one that has lost ranks.

The old store may have ended with rank 0. So the new group forms without it, and its own rank 0
then starts a store for PyTorch's other back ends. A job that takes replacements starts so too.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from _ranklink_torch import SECRET_VARIABLE
from ranklink._base.environment import variable
from ranklink._config import options
from ranklink.errors import InvalidArgument, PeerLost, Unavailable
from ranklink.group import Group
from ranklink.torch._groups import joining
from ranklink.torch._groups.process_group import ProcessGroup

# PyTorch keeps dialling a store whose rank has died, so this bounds the delay of one more death.
_CONNECT_TIMEOUT = timedelta(seconds=10)


@dataclass
class _Handover:
    """PyTorch has no way to pass a back end the group that it is to use."""

    group: Group | None = None


handover = _Handover()


def shrink(world: ProcessGroup, exclude: Any, seconds: float | None) -> None:
    old = world.group._communicator.ranks
    world.successor = (world.successor or world.group).shrink(exclude, timeout=seconds)
    while not (store := _share_store(world.successor, seconds)):
        world.successor = world.successor.shrink(timeout=seconds)
    kept = set(world.successor._communicator.ranks)
    world.successor.lost = [number for number, rank in enumerate(old) if rank not in kept]
    _succeed(world, world.successor, store)


def recover(world: ProcessGroup, seconds: float | None) -> None:
    if not variable(SECRET_VARIABLE):
        raise InvalidArgument(
            "recover: no replacement could find this job; start it with `ranklink run --restarts` "
            f"or with {SECRET_VARIABLE} set at every rank, or call shrink"
        )
    group, store = _take_in(world.group.recover(timeout=seconds), seconds, is_new=False)
    _succeed(world, group, store)


def init_without_store(init: Callable[..., None], arguments: dict[str, Any]) -> None:
    """Stands in for `init_process_group`, whose store would wait for ranks that are past it."""
    if dist.is_initialized() or handover.group:
        return init(**arguments)
    timeout = arguments.get("timeout") or dist.constants.default_pg_timeout
    rank, size = (arguments.get(name, -1) for name in ("rank", "world_size"))
    chosen = options.resolve(
        rank=None if rank == -1 else rank,
        world_size=None if size == -1 else size,
        secret=variable(SECRET_VARIABLE) or None,
        timeout=timeout.total_seconds(),
    )
    if not variable(SECRET_VARIABLE):
        if not chosen.is_restarted:
            return init(**arguments)
        expected = "the value that the job started with, since RANKLINK_REPLACE is set"
        raise InvalidArgument.of("init", SECRET_VARIABLE, None, expected)
    store_host = urlsplit(arguments.get("init_method") or "").hostname
    group = joining.join_without_store(replace(chosen, root=chosen.root or store_host or ""))
    group, store = _take_in(group, None, is_new=bool(group.lost))
    return _init(init, group, store, arguments | {"timeout": timeout, "init_method": None})


def _take_in(group: Group, seconds: float | None, *, is_new: bool) -> tuple[Group, Any]:
    """After one more death, `lost` also lists the replacements that came before it."""
    while True:
        if store := _share_store(group, seconds):
            new = torch.zeros(group.size, dtype=torch.uint8)
            with suppress(PeerLost):
                group.all_gather(new, torch.tensor([is_new], dtype=torch.uint8), timeout=seconds)
                group.lost = new.nonzero().flatten().tolist()
                if group.agree(True, timeout=seconds):
                    return group, store
        group = group.recover(timeout=seconds)


def _share_store(group: Group, seconds: float | None) -> Any:
    """Returns None if a rank was lost. The vote of the `shrink` or `recover` that follows is no."""
    host, port, store = _host_of_rank_0(group), torch.zeros(1, dtype=torch.int32), None
    problem = None
    try:
        if group.rank == 0:
            store = dist.TCPStore(host, 0, None, True, _CONNECT_TIMEOUT, wait_for_workers=False)
            port[0] = store.port
        group.broadcast(port, 0, timeout=seconds)
        store = store or dist.TCPStore(host, int(port), None, False, _CONNECT_TIMEOUT)
    except PeerLost:
        return None
    except dist.DistError as error:
        problem = error
    if problem and next(group._member.job.departures(), None) is None:
        raise Unavailable(f"PyTorch's new store at {host} cannot be reached: {problem}", ranks=[0])
    return store if group.agree(not problem, timeout=seconds) else None


def _host_of_rank_0(group: Group) -> str:
    job = group._member.job
    if len({job.node_of(rank) for rank in group._communicator.ranks}) == 1:
        return "127.0.0.1"
    return next(each.address for each in group.endpoints(0) if each.protocol == "tcp")


def _succeed(world: ProcessGroup, group: Group, store: Any) -> None:
    arguments = {
        "backend": dist.get_backend(),
        "timeout": timedelta(seconds=world.runner.seconds),
        "device_id": world.bound_device_id,
    }
    dist.destroy_process_group()
    # Each init would wrap the hook in one more.
    hook = sys.excepthook
    _init(dist.init_process_group, group, store, arguments)
    sys.excepthook = hook


def _init(init: Callable[..., None], group: Group, store: Any, arguments: dict[str, Any]) -> None:
    store.set_timeout(arguments["timeout"])
    handover.group = group
    try:
        init(**arguments | {"store": store, "rank": group.rank, "world_size": group.size})
    finally:
        handover.group = None
