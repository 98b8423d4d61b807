"""The collective methods of a process group, as a table."""

from typing import Literal, NamedTuple

from ranklink.torch._calls import collectives as steps


class Operation(NamedTuple):
    collective: steps.Collective
    operator: str
    """Its name in torch.ops.c10d."""
    arity: int
    """How many operands come before its options."""
    short_form: tuple[str, ...] = ()
    """The arguments that may take the options' place, before a time-out."""
    version_bumps: Literal["never", "once", "per rank"] = "never"
    """How often its outputs' version counters rise. On Gloo, each copy into an output counts."""


# By the methods' names. PyTorch has renamed several, and libraries call both names.
OPERATIONS = {
    "barrier": Operation(steps.barrier, "barrier", 0),
    "allreduce": Operation(steps.all_reduce, "allreduce_", 1, ("op",)),
    "allreduce_coalesced": Operation(steps.all_reduce_each, "allreduce_coalesced_", 1, (), "once"),
    "reduce": Operation(steps.reduce, "reduce_", 1, ("root", "op")),
    "broadcast": Operation(steps.broadcast, "broadcast_", 1, ("root",)),
    "allgather": Operation(steps.all_gather, "allgather_", 2, (), "once"),
    "allgather_coalesced": Operation(steps.all_gather_each, "allgather_coalesced_", 2, (), "once"),
    "all_gather_single _allgather_base": Operation(
        steps.all_gather_single, "_allgather_base_", 2, (), "per rank"
    ),
    "all_gather_single_coalesced allgather_into_tensor_coalesced": Operation(
        steps.all_gather_single, "allgather_into_tensor_coalesced_", 2, (), "per rank"
    ),
    "reduce_scatter": Operation(steps.reduce_scatter, "reduce_scatter_", 2, ("op",), "once"),
    "reduce_scatter_single _reduce_scatter_base": Operation(
        steps.reduce_scatter_single, "_reduce_scatter_base_", 2, (), "once"
    ),
    "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced": Operation(
        steps.reduce_scatter_single, "reduce_scatter_tensor_coalesced_", 2, (), "once"
    ),
    "gather": Operation(steps.gather, "gather_", 2, ("root",), "once"),
    "gather_single gather_into_tensor": Operation(
        steps.gather_single, "gather_into_tensor_", 2, ("root",), "once"
    ),
    "scatter": Operation(steps.scatter, "scatter_", 2, ("root",)),
    "alltoall": Operation(steps.all_to_all, "alltoall_", 2, (), "once"),
    "all_to_all_single alltoall_base": Operation(steps.all_to_all_single, "alltoall_base_", 4),
}
