"""PyTorch's collectives, each turned into steps: calls on a group, with their arguments."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import prod
from typing import Any

import torch

from ranklink.errors import InvalidArgument
from ranklink.group import Group
from ranklink.torch._calls.options import COMBINE, reduction
from ranklink.torch._calls.sparse import SparseSum
from ranklink.torch._calls.tensors import Tensor, Tensors, assign

Step = tuple[Any, ...]
Steps = Iterator[Step]
Collective = Callable[..., Steps]
"""Takes a Call, and then PyTorch's operands."""


class Call(Tensors):
    """One of PyTorch's calls."""

    has_blocking_step = False

    def __init__(self, group: Group, options: Any, has_first_release: bool) -> None:
        super().__init__()
        self.group = group
        self.options = options
        self._has_first_release = has_first_release

    @property
    def root(self) -> Any:
        return self.options.rootRank

    @property
    def is_root(self) -> bool:
        return bool(self.options.rootRank == self.group.rank)

    def reduction(self) -> tuple[str, Any]:
        self.is_reduction = True
        return reduction(self.options)

    def stays_sparse(self, tensor: Tensor, op: str) -> bool:
        """The first release sends a dense copy, and other ops count the missing zeros."""
        if not tensor.is_sparse or self._has_first_release:
            return False
        return op == "sum" or (op == "avg" and tensor.is_floating_point())

    def sum_sparse(self, tensor: Tensor, senders: range, receivers: range, op: str) -> Step:
        total = SparseSum(self.group, tensor, senders, receivers)
        self.add_result(tensor)
        self.has_blocking_step = True
        self.write_back(partial(total.finish, len(senders) if op == "avg" else 1))
        return (total.start,)

    def everyone(self) -> range:
        return range(self.group.size)

    def only_root(self) -> range:
        if not 0 <= self.root < self.group.size:
            expected = f"a rank from 0 to {self.group.size - 1}"
            raise InvalidArgument.of("torch.distributed", "the root", self.root, expected)
        return range(self.root, self.root + 1)


def listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def only(operation: str, tensors: Any) -> Any:
    if len(tensors := listed(tensors)) != 1:
        raise InvalidArgument.of(operation, "the number of tensors", len(tensors), "1")
    return tensors[0]


def _blocks(operation: str, lists: Any) -> Any:
    """A tensor for each rank, which may come inside another list."""
    return lists if lists and isinstance(lists[0], torch.Tensor) else only(operation, lists)


def _scaled(tensor: Tensor, factor: Any) -> Tensor:
    return tensor if factor is None else tensor.detach() * factor


def _in_elements(splits: Iterable[int], tensor: Tensor) -> list[int] | None:
    return [rows * prod(tensor.shape[1:]) for rows in splits] or None


def barrier(call: Call) -> Steps:
    yield (call.group.barrier,)


def all_reduce(call: Call, tensors: Any) -> Steps:
    """Several tensors are this rank's replicas. All of them count, and each gets the result."""
    first, *replicas = listed(tensors)
    if replicas:
        op, factor = call.reduction()
        if op not in COMBINE or factor is not None:
            expected = "one tensor for AVG or PREMUL_SUM"
            raise InvalidArgument.of("all_reduce", "the number of tensors", len(tensors), expected)
        for each in replicas:
            assign(first, COMBINE[op](first.detach(), each.detach()))
    yield from all_reduce_each(call, [first])
    _copy_to_replicas(call, first, replicas)


def _copy_to_replicas(call: Call, source: Tensor, replicas: list[Tensor]) -> None:
    for each in replicas:
        call.add_result(each)
        call.write_back(partial(assign, each, source))


def all_reduce_each(call: Call, tensors: Any) -> Steps:
    op, factor = call.reduction()
    for tensor in tensors:
        if factor is not None:
            assign(tensor, _scaled(tensor, factor))
        if call.stays_sparse(tensor, op):
            yield call.sum_sparse(tensor, call.everyone(), call.everyone(), op)
        else:
            yield call.group.all_reduce, call.write(tensor), op


def reduce(call: Call, tensors: Any) -> Steps:
    tensor, (op, factor) = only("reduce", tensors), call.reduction()
    if factor is None and call.stays_sparse(tensor, op):
        yield call.sum_sparse(tensor, call.everyone(), call.only_root(), op)
        return
    if not call.is_root:
        call.add_result(tensor)
    yield _reduce(call, tensor, tensor, call.root)


def _reduce(call: Call, output: Tensor, given: Tensor, root: int) -> Step:
    op, factor = call.reduction()
    given = _scaled(given, factor)
    if root != call.group.rank:
        return call.group.reduce, call.read(given), root, op
    if given is not output:
        assign(output, given)
    return call.group.reduce, call.write(output), root, op


def broadcast(call: Call, tensors: Any) -> Steps:
    replicas = list(listed(tensors))
    tensor = replicas.pop(getattr(call.options, "rootTensor", 0))
    if call.stays_sparse(tensor, "sum"):
        yield call.sum_sparse(tensor, call.only_root(), call.everyone(), "sum")
    elif call.is_root:
        call.add_result(tensor)
        yield call.group.broadcast, call.read(tensor), call.root
    else:
        yield call.group.broadcast, call.write(tensor), call.root
    _copy_to_replicas(call, tensor, replicas)


def all_gather(call: Call, outputs: Any, inputs: Any) -> Steps:
    yield _all_gather(call, _blocks("all_gather", outputs), only("all_gather", inputs))


def all_gather_each(call: Call, outputs: Any, inputs: Any) -> Steps:
    """`outputs` has a list for each rank."""
    if any(len(each) != len(inputs) for each in outputs):
        lengths, expected = [*map(len, outputs)], f"{len(inputs)} each, as there are inputs"
        raise InvalidArgument.of("all_gather_coalesced", "the lists' sizes", lengths, expected)
    for index, part in enumerate(inputs):
        yield _all_gather(call, [each[index] for each in outputs], part)


def _all_gather(call: Call, blocks: Any, part: Tensor) -> Step:
    out = [call.write(block) for block in blocks]
    if len({block.numel() for block in blocks}) < 2:
        return call.group.all_gather, out, call.read_after(part, len(out), call.group.rank)
    return call.group.all_to_all, out, call.read_all_after([part] * len(out), len(out))


def all_gather_single(call: Call, outputs: Any, inputs: Any) -> Steps:
    for output, part in zip(listed(outputs), listed(inputs), strict=True):
        out, shift = call.write(output), call.group.rank * part.numel() * part.itemsize
        yield call.group.all_gather, out, call.read_after(part, 1, 0, shift)


def reduce_scatter(call: Call, outputs: Any, inputs: Any) -> Steps:
    output, blocks = only("reduce_scatter", outputs), _blocks("reduce_scatter", inputs)
    if len({block.numel() for block in blocks}) > 1:
        yield from (_reduce(call, output, each, rank) for rank, each in enumerate(blocks))
        return
    op, factor = call.reduction()
    part = call.write(output)
    yield (
        call.group.reduce_scatter,
        part,
        _read_blocks(call, [_scaled(b, factor) for b in blocks]),
        op,
    )


def _read_blocks(call: Call, blocks: Any) -> list[object]:
    """An input for each rank, after the one output."""
    own = call.group.rank
    return [call.read_after(each, 1, 0 if r == own else None) for r, each in enumerate(blocks)]


def reduce_scatter_single(call: Call, outputs: Any, inputs: Any) -> Steps:
    op, factor = call.reduction()
    for output, whole in zip(listed(outputs), listed(inputs), strict=True):
        part, shift = call.write(output), -call.group.rank * output.numel() * output.itemsize
        yield (
            call.group.reduce_scatter,
            part,
            call.read_after(_scaled(whole, factor), 1, 0, shift),
            op,
        )


def gather(call: Call, outputs: Any, inputs: Any) -> Steps:
    out = [call.write(block) for block in _blocks("gather", outputs)] if call.is_root else []
    part = call.read_after(only("gather", inputs), len(out), call.group.rank)
    yield call.group.gather, out, part, call.root


def gather_single(call: Call, output: Tensor, part: Tensor) -> Steps:
    out = call.write(output) if call.is_root else None
    shift = call.group.rank * part.numel() * part.itemsize
    yield call.group.gather, out, call.read_after(part, int(call.is_root), 0, shift), call.root


def scatter(call: Call, outputs: Any, inputs: Any) -> Steps:
    blocks = _blocks("scatter", inputs) if call.is_root else ()
    part = call.write(only("scatter", outputs))
    yield call.group.scatter, part, _read_blocks(call, blocks), call.root


def all_to_all(call: Call, outputs: Any, inputs: Any) -> Steps:
    out = [*map(call.write, outputs)]
    yield call.group.all_to_all, out, call.read_all_after(inputs, len(out))


def all_to_all_single(
    call: Call, output: Tensor, data: Tensor, out_rows: Any, in_rows: Any
) -> Steps:
    splits = _in_elements(out_rows, output), _in_elements(in_rows, data)
    yield call.group.all_to_all, call.write(output), call.read_after(data, 1, None), *splits
