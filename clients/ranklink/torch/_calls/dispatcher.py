"""Sends a call through PyTorch's dispatcher, when something there must see it.

A process group that is written in Python is called directly, which is fast. But the profiler,
dispatch modes such as CommDebugMode, torch.func and tensor subclasses act only on the `c10d`
operators. So then the call is made as its operator. The operator's own kernel needs a C++ back end,
so a dispatch mode beneath all the others takes its place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from ranklink.errors import InvalidArgument
from ranklink.torch._calls.tensors import Tensor

_count_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
_is_profiling = torch.autograd._profiler_enabled


def tensors_in(operands: Sequence[Any]) -> list[Tensor]:
    found = []
    for each in operands:
        if isinstance(each, torch.Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += tensors_in(each)
    return found


def is_needed(tensors: list[Tensor]) -> bool:
    if _count_modes() or _is_transforming() or _is_profiling():
        return True
    for tensor in tensors:  # noqa: SIM110 (a generator would double this function's time)
        if tensor._python_dispatch or tensor.is_meta:
            return True
    return False


def call(
    operator: str,
    title: str,
    process_group: Any,
    operands: Sequence[Any],
    options: Any,
    run: Callable[..., Any],
) -> Any:
    """`run` takes the operands as they reach the kernel, and returns the Work."""
    for tensor in tensors_in(operands):
        if hasattr(tensor, "to_local") and hasattr(tensor, "device_mesh"):
            expected = "a plain tensor, such as a DTensor's to_local()"
            raise InvalidArgument.of("torch.distributed", "the tensor", "DTensor", expected)
    overload = getattr(torch.ops.c10d, operator).default
    arguments, positions = _arguments(overload._schema, process_group, operands, options)

    def kernel(given: Sequence[Any]) -> Any:
        found = [given[position] for position in positions]
        inputs = tensors_in(found[1:2] or found)
        with torch._C._profiler._RecordFunctionFast(f"ranklink:{title}", inputs):
            return run(*found)

    with _beneath_all_modes(mode := _Kernel(kernel)):
        result = overload(*arguments)
    return mode.work or dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


def _arguments(
    schema: Any, process_group: Any, operands: Sequence[Any], options: Any
) -> tuple[list[Any], list[int]]:
    """The operator's arguments, and the positions of the operands among them."""
    reduce_op = getattr(options, "reduceOp", dist.ReduceOp.SUM)
    fixed = {
        "process_group": process_group.boxed(),
        "reduce_op": _BOXED_OPS.get(getattr(reduce_op, "op", reduce_op)),
        "root_rank": getattr(options, "rootRank", 0),
        "root_tensor": getattr(options, "rootTensor", 0),
        "async_op": getattr(options, "asyncOp", True),
        "asyncOp": getattr(options, "asyncOp", True),
        "timeout": -1,
        "sparse_indices": None,
        "device_ids": [],
    }
    if not operands:
        fixed["tensor"] = torch.empty(1, dtype=torch.uint8, device="cpu")
    arguments, positions = [], []
    for argument in schema.arguments:
        if argument.name in fixed:
            arguments.append(fixed[argument.name])
        elif argument.has_default_value():
            arguments.append(argument.default_value)
        else:
            positions.append(len(arguments))
            arguments.append(_nested(operands[len(positions) - 1], str(argument.type)))
    return arguments, positions


def _nested(operand: Any, kind: str) -> Any:
    """The short forms of a process group's methods leave out a level of lists."""
    if kind == "List[Tensor]" and isinstance(operand, torch.Tensor):
        return [operand]
    if kind == "List[List[Tensor]]" and operand and isinstance(operand[0], torch.Tensor):
        return [operand]
    return operand


class _Kernel(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, kernel: Callable[[Sequence[Any]], Any]) -> None:
        super().__init__()
        self._kernel = kernel
        self.work: Any = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise PyTorch would import Dynamo, which takes a second."""
        return False

    def __torch_dispatch__(
        self, operator: Any, _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = tensors_in(args)
        # The modes that are left are PyTorch's own for tracing, such as the one for fake tensors.
        if operator.namespace != "c10d" or _count_modes() or any(t.is_meta for t in tensors):
            return operator(*args, **(kwargs or {}))
        if any(tensor._python_dispatch for tensor in tensors):
            # The subclass unwraps its tensors, and calls the operator again.
            return NotImplemented
        self.work = self._kernel(args)
        boxed = self.work.boxed()
        return (args[0], boxed) if len(operator._schema.returns) == 2 else boxed


@contextmanager
def _beneath_all_modes(mode: _Kernel) -> Iterator[None]:
    with _modes_lifted():
        torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        with _modes_lifted() as modes:
            modes.remove(mode)


@contextmanager
def _modes_lifted() -> Iterator[list[Any]]:
    """Takes the modes off the stack, and then puts back those that are left in the list."""
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(_count_modes())]
    try:
        yield modes
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)


def _boxed(reduce_op: Any) -> Any:
    """A ReduceOp as operators take it. Only PyTorch's C++ can make one, so this catches one."""
    caught = []

    def catch(arguments: Sequence[Any]) -> Any:
        caught.append(arguments[2])
        return dist.Work()

    with _modes_lifted(), _beneath_all_modes(_Kernel(catch)):
        dist.ProcessGroup(0, 1).allreduce([torch.empty(0, device="cpu")], reduce_op)
    return caught[0]


_BOXED_OPS = {
    kind: _boxed(dist._make_nccl_premul_sum(1.0) if name == "PREMUL_SUM" else kind)
    for name, kind in dist.ReduceOp.RedOpType.__members__.items()
    if name != "UNUSED"
}
