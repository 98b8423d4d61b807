"""The process group that PyTorch calls. It routes each call, and starts its steps."""

import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import count, filterfalse, islice
from typing import Any

import torch
import torch.distributed as dist

from ranklink._async.steps import poll, run
from ranklink._base import faults
from ranklink._torch_entry import BACKEND
from ranklink.group import Group
from ranklink.torch import _debugging, _dispatcher, _errors, _futures, _leaving, _options
from ranklink.torch._collectives import Call, Step, only
from ranklink.torch._compiler import untraced
from ranklink.torch._loopback import Loopback
from ranklink.torch._operations import OPERATIONS, Operation
from ranklink.torch._other_backends import OtherBackends
from ranklink.torch._queued import Queued
from ranklink.torch._tensors import Tensors, bump_versions
from ranklink.torch._version import VERSION
from ranklink.torch._work import AsyncWork, Work

_C = torch._C._distributed_c10d
_CPU = torch.device("cpu")
_CUSTOM = dist.ProcessGroup.BackendType.CUSTOM


def _method(name: str, operation: Operation) -> Callable[..., Any]:
    arity, short_form = operation.arity, (*operation.short_form, "timeout")

    def method(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> Any:
        if not keywords and len(arguments) == arity + 1 and hasattr(arguments[-1], "timeout"):
            operands, options = arguments[:-1], arguments[-1]
        else:
            operands, options = _options.bind(arguments, dict(keywords), arity, short_form)
        tensors, others = _dispatcher.tensors_in(operands[:2]), self.others
        if others.group and others.serves(tensors[0].device if tensors else _CPU):
            return getattr(others.group, name)(*arguments, **keywords)
        if _dispatcher.is_needed(tensors):
            start, title = partial(self._start, operation, options), operation.collective.__name__
            return _dispatcher.call(operation.operator, title, self, operands, options, start)
        return self._start(operation, options, *operands)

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
        self.others = others
        self.has_first_release = has_first_release
        self._seconds = seconds
        self._store = store
        self._callbacks = _futures.CallbackThread()
        self._loopback = Loopback(group.rank)
        self._name = self._description = ""
        self._coalescing: list[Work] | None = None
        self._writing_back: dict[Work, None] = {}
        self._sequence_number = 0
        self._monitored_barriers = count()
        is_debugging = dist.get_debug_level() == dist.DebugLevel.DETAIL
        self._compares_calls = is_debugging and not has_first_release
        # For PyTorch's C++, which does not ask `_get_backend`.
        for backend in others.backends():
            self._register_backend(*backend)
        if VERSION >= (2, 14):
            self._named_backend = _NamedBackend(group.rank, group.size)
            self._set_default_backend(_CUSTOM)
            for device in filterfalse(others.serves, self._device_types):
                self._register_backend(device, _CUSTOM, self._named_backend)

    # Collectives.

    def _start(self, operation: Operation, options: Any, *operands: Any) -> Work:
        if self._compares_calls:
            self._compare(operation, options, operands)
        self._sequence_number += 1
        call = Call(self.group, options, self.has_first_release)
        with _errors.translated:
            steps = list(operation.collective(call, *operands))
            writes_back = bool(call.finishers)
            if not operation.arity:
                # As on Gloo, the results of earlier collectives are in place after a barrier.
                for earlier in list(self._writing_back):
                    call.on_success(earlier.exception)
            if operation.version_bumps != "never":
                times = self.group.size if operation.version_bumps == "per rank" else 1
                call.on_success(partial(bump_versions, call.results * times))
            # Before PyTorch 2.7, most options do not say, and the caller waits for the Work.
            is_async = getattr(options, "asyncOp", True)
            if not (is_async and writes_back):
                return self._run(steps, call, is_async)
            return self._run_and_remember(steps, call)

    def _run_and_remember(self, steps: list[Step], call: Call) -> Work:
        """Keeps the Work until it has written its results back, in case nobody waits for it."""
        for earlier in list(islice(self._writing_back, 2)):
            if earlier.is_completed():
                self._writing_back.pop(earlier, None)
        work = self._run(steps, call, is_async=True)
        self._writing_back[work] = None
        call.on_success(partial(self._writing_back.pop, work, None))
        return work

    def _compare(self, operation: Operation, options: Any, operands: Sequence[Any]) -> None:
        description = operation.collective.__name__
        if operation.arity == 1:
            tensors = _dispatcher.tensors_in(operands)
            description += f" on {[(list(each.shape), each.dtype) for each in tensors]}"
        call = Call(self.group, options, self.has_first_release)
        with _errors.translated:
            self._run(list(_debugging.compare_calls(call, description)), call, is_async=False)

    def _run(self, steps: list[Step], call: Call, is_async: bool) -> Work:
        # PyTorch's "unset" is negative.
        seconds = call.options.timeout.total_seconds()
        seconds = seconds if seconds > 0 else self._seconds
        is_queued = not self._callbacks.is_idle() or (is_async and call.has_blocking_step)
        if is_queued:
            transfers = [self._queue(step, seconds) for step in steps]
        else:
            works = [start(*rest, timeout=seconds, async_op=is_async) for start, *rest in steps]
            transfers = [work._operation for work in works if work]
        work = (AsyncWork if is_async else Work)(transfers, [call], seconds, self._callbacks.submit)
        if is_async:
            return self._track(work)
        work.wait() if is_queued else call.finish()
        return work

    def _queue(self, step: Step, seconds: float) -> Queued:
        start = partial(step[0], *step[1:], timeout=seconds, async_op=True)
        queued = Queued(self.group._communicator, lambda: start()._operation)
        self._callbacks.submit(queued.start)
        return queued

    def _track(self, work: Work) -> Work:
        if self._coalescing is not None:
            self._coalescing.append(work)
        if _C._allow_inflight_collective_as_graph_input():
            work.register()
        return work

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        if self.others.serves(_CPU):
            self.others.group.monitored_barrier(
                timeout or timedelta(seconds=self._seconds), wait_all_ranks
            )
            return
        seconds = timeout.total_seconds() if timeout else self._seconds
        number = next(self._monitored_barriers)
        with _errors.translated:
            _debugging.monitored_barrier(
                self.group, number, seconds, self._seconds, wait_all_ranks=wait_all_ranks
            )

    def _start_coalescing(self, device: Any) -> None:
        if self.others.serves(device):
            self.others.group._start_coalescing(device)
        else:
            self._coalescing = []

    def _end_coalescing(self, device: Any) -> Any:
        if self.others.serves(device):
            return self.others.group._end_coalescing(device)
        works, self._coalescing = self._coalescing or [], None
        return Work.of_all(works, self._seconds, self._callbacks.submit)

    # Messages.

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Any:  # noqa: N803
        return self._message("send", "send", self._send, tensors, dstRank, tag)

    def recv(self, tensors: Any, srcRank: int, tag: int = 0) -> Any:  # noqa: N803
        return self._message("recv", "recv_", self._recv, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        start = lambda tensors, tag: self._recv(tensors, None, tag)  # noqa: E731
        return self._message("recv_anysource", "recv_any_source_", start, tensors, tag)

    def _message(self, name: str, operator: str, start: Callable[..., Work], *operands: Any) -> Any:
        with _errors.translated:
            tensor = only(name, operands[0])
            if self.others.serves(tensor.device):
                return getattr(self.others.group, name)(*operands)
            self._sequence_number += 1
            if _dispatcher.is_needed([tensor]):
                return _dispatcher.call(operator, name, self, operands, None, start)
            return start(*operands)

    def _send(self, tensors: Any, peer: int, tag: int) -> Work:
        tensor, lent = only("send", tensors), Tensors()
        lent.results.append(tensor)
        if peer == self.group.rank:
            self._loopback.send(tensor, tag)
            return self._message_work([], lent)
        return self._message_work([self.group.isend(lent.read(tensor), peer, tag)._operation], lent)

    def _recv(self, tensors: Any, peer: int | None, tag: int) -> Work:
        tensor, lent = only("recv", tensors), Tensors()
        if peer == self.group.rank:
            lent.results.append(tensor)
            return self._message_work([self._loopback.receive(tensor, tag)], lent)
        receive = self.group.irecv(lent.write(tensor), peer, tag)
        return self._message_work([receive._operation], lent)

    def _message_work(self, transfers: list[Any], tensors: Tensors) -> Work:
        # Messages end in any order, so each future has a thread.
        return self._track(AsyncWork(transfers, [tensors], self._seconds, _futures.start))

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
        seconds = timeout.total_seconds() if timeout else self._seconds
        store = dist.PrefixStore(f"{name}/", self._store)
        made = ProcessGroup(group, seconds, store, others, has_first_release=self.has_first_release)
        made.setGroupName(name)
        made.setGroupDesc(group_desc or f"{self._description}:split")
        return made

    def start_queued(self) -> None:
        run(poll(self._callbacks.is_idle, time.monotonic() + self._seconds))

    def shutdown(self) -> None:
        # In a `finally` after an error, the peers may never match what is pending.
        if (raised := sys.exception()) and faults.is_failure(raised):
            self._leave_after(raised)
        else:
            self.start_queued()
            if self.group._communicator.is_job:
                self.leave_job()
            else:
                self.group.close(timeout=self._seconds)
            self._close_own_parts()
        self.others.end("shutdown")

    def leave_job(self) -> None:
        if self.group._communicator.is_job:
            _leaving.leave(self.group, self._seconds)

    def abort(self) -> None:
        self._leave_after(RuntimeError("its process group was aborted"))
        self.others.end("abort")

    def _leave_after(self, raised: BaseException) -> None:
        self.group.__exit__(type(raised), raised, None)
        self._close_own_parts()

    def _close_own_parts(self) -> None:
        while self._writing_back:
            self._writing_back.popitem()[0].exception()
        self._loopback.close()
        self._callbacks.close()

    # What PyTorch asks of a process group, or of a back end.

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = timeout.total_seconds()
        self.others.set_timeout(timeout)

    _set_default_timeout = set_timeout

    @property
    def _device_types(self) -> list[Any]:
        return [*map(torch.device, self.others.devices)]

    def _get_backend(self, device: Any) -> Any:
        if self.others.devices.get(torch.device(device).type) == BACKEND:
            return self
        return super()._get_backend(device)

    def eager_connect_single_device(self, _device: object) -> None:
        """Channels are made on first use, whatever the device."""

    def get_group_store(self) -> Any:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence_number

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
