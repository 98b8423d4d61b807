"""PyTorch's operations, each turned into calls on a group."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import partial, wraps
from math import prod
from typing import Any

import torch
import torch.distributed as dist

from ranklink._async.steps import poll, run
from ranklink._base import faults
from ranklink.errors import InvalidArgument
from ranklink.group import Group
from ranklink.torch import _errors, _futures, _options
from ranklink.torch._queued import Queued
from ranklink.torch._tensors import Outputs, Tensor, read, read_indices
from ranklink.torch._work import Work

BACKEND = "ranklink"
_CPU = torch.device("cpu")


class _Call(Outputs):
    """One of PyTorch's calls."""

    def __init__(self, options: Any) -> None:
        super().__init__()
        self.options = options

    @property
    def root(self) -> Any:
        return self.options.rootRank

    def reduction(self) -> tuple[str, Any]:
        return _options.reduction(self.options)


_Collectives = Iterator[tuple[Any, ...]]
"""Each is a collective of the group, and its arguments."""


def _collective(
    arity: int, *short_form: str
) -> Callable[[Callable[..., _Collectives]], Callable[..., Work]]:
    """Makes a method that takes `arity` operands, then options or `short_form` and a time-out."""
    short_form += ("timeout",)

    def decorate(collectives: Callable[..., _Collectives]) -> Callable[..., Work]:
        @wraps(collectives)
        def method(self: "ProcessGroup", *arguments: Any, **keywords: Any) -> Work:
            if not keywords and len(arguments) == arity + 1 and hasattr(arguments[-1], "asyncOp"):
                operands, options = arguments[:-1], arguments[-1]
            else:
                operands, options = _options.bind(arguments, keywords, arity, short_form)
            call = _Call(options)
            return self._run(collectives(self, call, *operands), call)

        return method

    return decorate


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _only(operation: str, tensors: Any) -> Any:
    if len(listed := _listed(tensors)) != 1:
        raise InvalidArgument.of(operation, "the number of tensors", len(listed), "1")
    return listed[0]


def _blocks(operation: str, lists: Any) -> Any:
    """A tensor for each rank, which may come inside another list."""
    return lists if lists and isinstance(lists[0], torch.Tensor) else _only(operation, lists)


def _scaled(tensor: Tensor, factor: Any) -> Tensor:
    return tensor if factor is None else tensor.detach() * factor


def _in_elements(splits: Iterable[int], tensor: Tensor) -> list[int] | None:
    return [rows * prod(tensor.shape[1:]) for rows in splits] or None


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, group: Group, seconds: float, *, sends_indices: bool) -> None:
        super().__init__(group.rank, group.size)
        self.group = group
        self.sends_indices = sends_indices
        self._seconds = seconds
        self._callbacks = _futures.CallbackThread()
        self._name = self._description = ""
        self._coalescing: list[Work] | None = None

    def _run(self, collectives: _Collectives, call: _Call) -> Work:
        # PyTorch's "unset" is negative.
        seconds = call.options.timeout.total_seconds()
        seconds = seconds if seconds > 0 else self._seconds
        is_async, is_queued = call.options.asyncOp, not self._callbacks.is_idle()
        with _errors.translated:
            if is_queued:
                transfers = [self._queue(collective, seconds) for collective in collectives]
            else:
                works = [
                    start(*rest, timeout=seconds, async_op=is_async) for start, *rest in collectives
                ]
                transfers = [work._operation for work in works if work]
        work = Work(transfers, call, seconds, self._callbacks.submit)
        if not is_async:
            work.wait() if is_queued else call.copy_back()
        elif self._coalescing is not None:
            self._coalescing.append(work)
        return work

    def _queue(self, collective: tuple[Any, ...], seconds: float) -> Queued:
        start = partial(collective[0], *collective[1:], timeout=seconds, async_op=True)
        queued = Queued(self.group._communicator, lambda: start()._operation)
        self._callbacks.submit(queued.start)
        return queued

    @_collective(0)
    def barrier(self, call: _Call) -> _Collectives:
        yield (self.group.barrier,)

    @_collective(1, "op")
    def allreduce(self, call: _Call, tensors: Any) -> _Collectives:
        yield from self._all_reduce(call, [_only("all_reduce", tensors)])

    @_collective(1)
    def allreduce_coalesced(self, call: _Call, tensors: Any) -> _Collectives:
        yield from self._all_reduce(call, tensors)

    def _all_reduce(self, call: _Call, tensors: Any) -> _Collectives:
        op, factor = call.reduction()
        for tensor in tensors:
            if factor is not None:
                tensor.detach().mul_(factor)
            yield self.group.all_reduce, call.write(tensor), op
            if tensor.is_sparse and self.sends_indices:
                # An optimizer treats an entry that sums to zero unlike one that no rank has.
                yield self.group.all_reduce, call.write_indices(tensor), "max"

    @_collective(1, "root", "op")
    def reduce(self, call: _Call, tensors: Any) -> _Collectives:
        tensor = _only("reduce", tensors)
        if call.root != self.group.rank:
            call.tensors.append(tensor)
        yield self._reduce(call, tensor, tensor, call.root)
        if tensor.is_sparse and self.sends_indices:
            indices = call.write_indices if call.root == self.group.rank else read_indices
            yield self.group.reduce, indices(tensor), call.root, "max"

    def _reduce(self, call: _Call, output: Tensor, given: Tensor, root: int) -> tuple[Any, ...]:
        op, factor = call.reduction()
        given = _scaled(given, factor)
        if root != self.group.rank:
            return self.group.reduce, read(given), root, op
        if given is not output:
            output.detach().copy_(given if given.is_sparse else given.view(output.shape))
        return self.group.reduce, call.write(output), root, op

    @_collective(1, "root")
    def broadcast(self, call: _Call, tensors: Any) -> _Collectives:
        tensor = _only("broadcast", tensors)
        if call.root == self.group.rank:
            call.tensors.append(tensor)
            yield self.group.broadcast, read(tensor), call.root
        else:
            yield self.group.broadcast, call.write(tensor), call.root
        if tensor.is_sparse and self.sends_indices:
            indices = read_indices if call.root == self.group.rank else call.write_indices
            yield self.group.broadcast, indices(tensor), call.root

    @_collective(2)
    def allgather(self, call: _Call, outputs: Any, inputs: Any) -> _Collectives:
        yield self._all_gather(call, _blocks("all_gather", outputs), _only("all_gather", inputs))

    @_collective(2)
    def allgather_coalesced(self, call: _Call, outputs: Any, inputs: Any) -> _Collectives:
        """`outputs` has a list for each rank."""
        if any(len(each) != len(inputs) for each in outputs):
            lengths, expected = [*map(len, outputs)], f"{len(inputs)} each, as there are inputs"
            raise InvalidArgument.of("all_gather_coalesced", "the lists' sizes", lengths, expected)
        for index, part in enumerate(inputs):
            yield self._all_gather(call, [each[index] for each in outputs], part)

    def _all_gather(self, call: _Call, blocks: Any, part: Tensor) -> tuple[Any, ...]:
        out = [call.write(block) for block in blocks]
        if len({block.numel() for block in blocks}) < 2:
            return self.group.all_gather, out, read(part)
        return self.group.all_to_all, out, [read(part) for _ in blocks]

    @_collective(2)
    def all_gather_single_coalesced(self, call: _Call, outputs: Any, inputs: Any) -> _Collectives:
        for output, part in zip(_listed(outputs), _listed(inputs), strict=True):
            yield self.group.all_gather, call.write(output), read(part)

    @_collective(2, "op")
    def reduce_scatter(self, call: _Call, outputs: Any, inputs: Any) -> _Collectives:
        output, blocks = _only("reduce_scatter", outputs), _blocks("reduce_scatter", inputs)
        if len({block.numel() for block in blocks}) > 1:
            yield from (self._reduce(call, output, each, r) for r, each in enumerate(blocks))
            return
        op, factor = call.reduction()
        whole = [read(_scaled(block, factor)) for block in blocks]
        yield self.group.reduce_scatter, call.write(output), whole, op

    @_collective(2)
    def reduce_scatter_single_coalesced(
        self, call: _Call, outputs: Any, inputs: Any
    ) -> _Collectives:
        op, factor = call.reduction()
        for output, whole in zip(_listed(outputs), _listed(inputs), strict=True):
            yield self.group.reduce_scatter, call.write(output), read(_scaled(whole, factor)), op

    @_collective(2, "root")
    def gather(self, call: _Call, outputs: Any, inputs: Any) -> _Collectives:
        blocks = _blocks("gather", outputs) if call.root == self.group.rank else ()
        out = [call.write(block) for block in blocks]
        yield self.group.gather, out, read(_only("gather", inputs)), call.root

    @_collective(2, "root")
    def scatter(self, call: _Call, outputs: Any, inputs: Any) -> _Collectives:
        blocks = _blocks("scatter", inputs) if call.root == self.group.rank else ()
        part = call.write(_only("scatter", outputs))
        yield self.group.scatter, part, [*map(read, blocks)], call.root

    @_collective(2)
    def alltoall(self, call: _Call, outputs: Any, inputs: Any) -> _Collectives:
        yield self.group.all_to_all, [*map(call.write, outputs)], [*map(read, inputs)]

    @_collective(4)
    def all_to_all_single(
        self, call: _Call, output: Tensor, data: Tensor, out_rows: Any, in_rows: Any
    ) -> _Collectives:
        splits = _in_elements(out_rows, output), _in_elements(in_rows, data)
        yield self.group.all_to_all, call.write(output), read(data), *splits

    all_gather_single = all_gather_single_coalesced
    reduce_scatter_single = reduce_scatter_single_coalesced
    # The names that PyTorch had before 2.13, and that other libraries still call.
    _allgather_base = allgather_into_tensor_coalesced = all_gather_single
    _reduce_scatter_base = reduce_scatter_tensor_coalesced = reduce_scatter_single
    alltoall_base = all_to_all_single

    def send(self, tensors: Any, dstRank: int, tag: int = 0) -> Work:  # noqa: N803
        tensor, outputs = _only("send", tensors), Outputs()
        outputs.tensors.append(tensor)
        return self._message(self.group.isend, read(tensor), dstRank, tag, outputs)

    def recv(self, tensors: Any, srcRank: int | None, tag: int = 0) -> Work:  # noqa: N803
        outputs = Outputs()
        buffer = outputs.write(_only("recv", tensors))
        return self._message(self.group.irecv, buffer, srcRank, tag, outputs)

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def _message(
        self,
        start: Callable[..., Any],
        buffer: object,
        peer: int | None,
        tag: int,
        outputs: Outputs,
    ) -> Work:
        with _errors.translated:
            transfer = start(buffer, peer, tag)._operation
        # Messages end in any order, so each future has a thread.
        work = Work([transfer], outputs, self._seconds, _futures.start)
        if self._coalescing is not None:
            self._coalescing.append(work)
        return work

    def _start_coalescing(self, _device: object) -> None:
        self._coalescing = []

    def _end_coalescing(self, _device: object) -> Work:
        works, self._coalescing = self._coalescing or [], None
        return Work.of_all(works, self._seconds, self._callbacks.submit)

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = timeout.total_seconds()

    def start_queued(self) -> None:
        run(poll(self._callbacks.is_idle, time.monotonic() + self._seconds))

    def shutdown(self) -> None:
        # In a `finally` after an error, the peers may never match what is pending.
        if (raised := sys.exception()) and faults.is_failure(raised):
            self._leave_after(raised)
            return
        self.start_queued()
        self.group.close(timeout=self._seconds)
        self._callbacks.close()

    def abort(self) -> None:
        self._leave_after(RuntimeError("its process group was aborted"))

    def _leave_after(self, raised: BaseException) -> None:
        self.group.__exit__(type(raised), raised, None)
        self._callbacks.close()

    @property
    def _device_types(self) -> list[Any]:
        """Checkpointing looks here for the CPU."""
        return [_CPU]

    def _get_backend(self, device: Any) -> Any:
        return self if device == _CPU else super()._get_backend(device)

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
