"""The process group that PyTorch calls. It routes each call to a back end."""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
import torch.distributed as dist

from _ranklink_torch import BACKEND
from ranklink._base import faults
from ranklink.group import Group
from ranklink.torch import _errors
from ranklink.torch._calls import dispatcher
from ranklink.torch._calls.collectives import only
from ranklink.torch._calls.operations import OPERATIONS, Operation
from ranklink.torch._calls.options import bind
from ranklink.torch._compiler import untraced
from ranklink.torch._groups import leaving
from ranklink.torch._groups.other_backends import OtherBackends
from ranklink.torch._running.runner import Runner
from ranklink.torch._running.work import Work
from ranklink.torch._version import VERSION

_C = torch._C._distributed_c10d
_CPU = torch.device("cpu")
_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM


def _method(name: str, operation: Operation) -> Callable[..., Any]:
    arity, short_form = operation.arity, (*operation.short_form, "timeout")

    def method(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> Any:
        if not keywords and len(arguments) == arity + 1 and hasattr(arguments[-1], "timeout"):
            operands, options = arguments[:-1], arguments[-1]
        else:
            operands, options = bind(arguments, dict(keywords), arity, short_form)
        tensors, others = dispatcher.tensors_in(operands[:2]), self.others
        if others.group and others.serves(tensors[0].device if tensors else self._barrier_device()):
            return getattr(others.group, name)(*arguments, **keywords)
        if dispatcher.is_needed(tensors):
            start = partial(self.runner.start, operation, options)
            title = operation.collective.__name__
            return dispatcher.call(operation.operator, title, self, operands, options, start)
        return self.runner.start(operation, options, *operands)

    return method


def _with_collectives(kind: type) -> type:
    for names, operation in OPERATIONS.items():
        for name in names.split():
            setattr(kind, name, _method(name, operation))
    return kind


class _NamedBackend(_C.Backend):  # type: ignore[misc, name-defined]
    """Newer PyTorch asks each group for a back end, as when it attaches its flight recorder."""

    def getBackendName(self) -> str:  # noqa: N802
        return BACKEND


@untraced
@_with_collectives
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    supports_splitting = True
    supports_coalescing = False
    options = None

    def __init__(
        self,
        group: Group,
        seconds: float,
        store: Any,
        others: OtherBackends,
        *,
        has_first_release: bool,
    ) -> None:
        """`has_first_release` says that some rank of the job runs that release."""
        super().__init__(group.rank, group.size)
        self.group = group
        self.successor: Group | None = None
        """What an unfinished `ranklink.torch.shrink` has made of the group so far."""
        self.others = others
        self.has_first_release = has_first_release
        self.runner = Runner(group, seconds, has_first_release=has_first_release)
        self._store = store
        self._name = self._description = ""
        # For PyTorch's C++, which does not ask `_get_backend`.
        for backend in others.backends():
            self._register_backend(*backend)
        if VERSION >= (2, 14):
            self._named_backend = _NamedBackend(group.rank, group.size)
            self._set_default_backend(_CUSTOM)
            for device in filterfalse(others.serves, self._device_types):
                self._register_backend(device, _CUSTOM, self._named_backend)

    # Collectives.

    def _barrier_device(self) -> Any:
        return self.bound_device_id or _CPU

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        if self.others.serves(_CPU):
            self.others.group.monitored_barrier(
                timeout or timedelta(seconds=self.runner.seconds), wait_all_ranks
            )
            return
        self.runner.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)

    def _start_coalescing(self, device: Any) -> None:
        if self.others.serves(device):
            self.others.group._start_coalescing(device)
        else:
            self.runner.start_coalescing()

    def _end_coalescing(self, device: Any) -> Any:
        if self.others.serves(device):
            return self.others.group._end_coalescing(device)
        return self.runner.end_coalescing()

    # Messages.

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Any:  # noqa: N803
        return self._message("send", "send", self.runner.send, tensors, dstRank, tag)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Any:  # noqa: N803
        return self._message("recv", "recv_", self.runner.recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        start = lambda tensors, tag: self.runner.recv(tensors, None, tag)  # noqa: E731
        return self._message("recv_anysource", "recv_any_source_", start, tensors, tag)

    def _message(self, name: str, operator: str, start: Callable[..., Work], *operands: Any) -> Any:
        with _errors.translated:
            tensor = only(name, operands[0])
            if self.others.serves(tensor.device):
                return getattr(self.others.group, name)(*operands)
            self.runner.sequence_number += 1
            if dispatcher.is_needed([tensor]):
                return dispatcher.call(operator, name, self, operands, None, start)
            return start(*operands)

    # Making and ending groups.

    def subgroup(self, ranks: Sequence[int], name: str) -> Group:
        if self.has_first_release:
            return self.group.new_group(ranks, name)
        # PyTorch's name can differ between members, as with use_local_synchronization. So the
        # ranks alone, and how many groups have had them, identify it.
        made = self.group.new_group(ranks, BACKEND)
        made._communicator.name = name
        return made

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[Any] | None = None,
    ) -> Any:
        """Returns None at a rank that is not in `ranks`."""
        name = group_name or f"{self._name}:split:{list(ranks)}"
        others = self.others.split(ranks, timeout, opts, name, device_types)
        if self.group.rank not in ranks:
            return None
        if BACKEND not in others.devices.values():
            return others.group
        with _errors.translated:
            group = self.subgroup(ranks, name)
        seconds = timeout.total_seconds() if timeout else self.runner.seconds
        store = dist.PrefixStore(f"{name}/", self._store)
        made = ProcessGroup(group, seconds, store, others, has_first_release=self.has_first_release)
        made.setGroupName(name)
        made.setGroupDesc(group_desc or f"{self._description}:split")
        return made

    def shutdown(self) -> None:
        if not self.group._communicator.is_newest:
            # The job goes on in a newer group.
            self.runner.close()
            self.others.end("abort")
            return
        # In a `finally` after an error, the peers may never match what is pending.
        if (raised := sys.exception()) and faults.is_failure(raised):
            self._leave_after(raised)
        else:
            self.runner.start_queued()
            if self.group._communicator.is_job:
                self.leave_job()
            else:
                self.group.close(timeout=self.runner.seconds)
            self.runner.close()
        self.others.end("shutdown")

    def leave_job(self) -> None:
        if self.group._communicator.is_job:
            leaving.leave(self.group, self.runner.seconds)

    def abort(self) -> None:
        self._leave_after(RuntimeError("its process group was aborted"))
        self.others.end("abort")

    def _leave_after(self, raised: BaseException) -> None:
        self.group.__exit__(type(raised), raised, None)
        self.runner.close()

    # What PyTorch asks of a process group, or of a back end.

    def set_timeout(self, timeout: timedelta) -> None:
        self.runner.seconds = timeout.total_seconds()
        self.others.set_timeout(timeout)

    _set_default_timeout = set_timeout

    @property
    def _device_types(self) -> list[Any]:
        return [*map(torch.device, self.others.devices)]

    def _get_backend(self, device: Any) -> Any:
        if self.others.devices.get(torch.device(device).type) == BACKEND:
            return self
        return super()._get_backend(device)

    def eager_connect_single_device(self, device: Any) -> None:
        """It is how `device_id` arrives. Channels are made on first use, whatever the device."""
        self.bound_device_id = device

    def get_group_store(self) -> Any:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self.runner.sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0, so there is nothing to agree on."""

    def getBackendName(self) -> str:  # noqa: N802
        return BACKEND

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description
