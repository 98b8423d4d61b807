"""Seeded random programs of torch.distributed calls, which any back end can run.

A program is a list of calls. Running it gives all that a caller could observe after each: values,
layouts, version counters and gradients.
"""

import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch.distributed import ReduceOp

# There, Gloo's reduce_scatter_tensor ignores its op.
GLOO_ONLY_SUMS_SCATTERED = torch.__version__ < "2.7"
SIZE = 3
GROUPS = ((0, 1, 2), (0, 2), (1, 2), (1,))

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64)
SHAPES = ((), (0,), (5,), (3, 4), (2, 3, 2, 2), (70_000,))

# Gloo reduces and broadcasts raw memory, so there a tensor must have no gaps.
DENSE = ("contiguous", "transposed", "channels_last", "offset", "parameter", "inference")
# These it reads or writes with a copy.
READABLE = (*DENSE, "strided", "expanded")
WRITABLE = ("contiguous", "transposed", "channels_last", "offset", "strided")
CONTIGUOUS = ("contiguous", "offset")


@dataclass(frozen=True)
class Call:
    operation: str
    seed: int


def draw(seed, length):
    chance = random.Random(seed)
    return [Call(chance.choice(sorted(OPERATIONS)), chance.getrandbits(30)) for _ in range(length)]


def run(call, groups):
    """`groups` has a process group for each of GROUPS."""
    context = _Context(call.seed, groups)
    if dist.get_rank() not in context.members:
        return None
    OPERATIONS[call.operation](context)
    return context.describe(), [_observe(*each) for each in context.tensors]


def _observe(tensor, version):
    bumps = None if version is None else tensor._version - version
    grad = tensor.grad.tolist() if tensor.is_leaf and tensor.grad is not None else None
    if tensor.is_sparse:
        entries = tensor._indices().tolist(), tensor._values().tolist()
        return "sparse", tensor.is_coalesced(), entries, bumps
    return tensor.dtype, tensor.shape, tensor.stride(), bumps, tensor.tolist(), grad


def _laid_out(values, layout):
    if layout == "transposed" and values.dim() > 1:
        return values.mT.contiguous().mT
    if layout == "channels_last" and values.dim() == 4:
        return values.contiguous(memory_format=torch.channels_last)
    if layout == "offset":
        return torch.stack([values, values])[1]
    if layout == "strided":
        return torch.stack([values, values], -1)[..., 0]
    if layout == "expanded" and values.dim():
        return values[:1].expand_as(values)
    if layout == "parameter" and values.is_floating_point():
        return torch.nn.Parameter(values)
    if layout == "inference":
        with torch.inference_mode():
            return values.clone()
    return values


class _Context:
    """The choices of one call. Every rank makes the same ones, and only the values differ."""

    def __init__(self, seed, groups):
        self.chance = random.Random(seed)
        self._values = torch.Generator().manual_seed(seed * SIZE + dist.get_rank())
        self._choices = []
        self.members = self.choose(GROUPS)
        self.group, self.size = groups[GROUPS.index(self.members)], len(self.members)
        self.root = self.choose(self.members)
        self.is_root = self.root == dist.get_rank()
        self.ending = self.choose(("blocking", "wait", "future", "poll"))
        self.shape = self.choose(SHAPES)
        self.dtype = self.choose(FLOATS + INTEGERS)
        self.tensors = []

    def choose(self, options):
        self._choices.append(self.chance.choice(options))
        return self._choices[-1]

    def describe(self):
        return [str(each) for each in self._choices]

    def op(self):
        ops = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
        if self.dtype in INTEGERS:
            ops += [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
        return self.choose(ops)

    def values(self, shape):
        """Small integers, whose sums and products are exact in every dtype."""
        return torch.randint(0, 5, shape, generator=self._values).to(self.dtype)

    def watch(self, tensor):
        self.tensors.append((tensor, None if tensor.is_inference() else tensor._version))
        return tensor

    def tensor(self, layouts, shape=None):
        return self.list(layouts, 1, shape)[0]

    def list(self, layouts, count, shape=None):
        layout, shape = self.choose(layouts), self.shape if shape is None else shape
        return [self.watch(_laid_out(self.values(shape), layout)) for _ in range(count)]

    def rows(self, blocks):
        """The shape of so many of the call's tensors, joined."""
        self.shape = self.shape or (1,)
        return (blocks * self.shape[0], *self.shape[1:])

    def call(self, function, *arguments, has_future=True, **keywords):
        work = function(
            *arguments, **keywords, group=self.group, async_op=self.ending != "blocking"
        )
        if self.ending == "future" and has_future:
            work.get_future().wait()
        elif self.ending == "poll" and has_future:
            while not work.is_completed():
                pass
        if work:
            work.wait()


def _all_reduce(c):
    c.call(dist.all_reduce, c.tensor(DENSE), c.op())


def _all_reduce_complex(c):
    c.dtype = torch.complex64
    c.call(dist.all_reduce, c.tensor(CONTIGUOUS))


def _all_reduce_sparse(c):
    c.dtype, dims = c.choose((torch.float32, torch.int64)), c.choose((1, 2))
    count = int(torch.randint(6, (), generator=c._values))
    indices = torch.randint(3, (dims, count), generator=c._values)
    values, shape = c.values((count, 3)[: 3 - dims]) - 2, (10**9, 3)
    tensor = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    c.call(dist.all_reduce, c.watch(tensor))


def _all_reduce_coalesced(c):
    tensors = [c.tensor(WRITABLE), c.tensor(WRITABLE, (3,))]
    c.ending = "blocking"
    c.call(dist.all_reduce_coalesced, tensors, c.op())


def _reduce(c):
    c.call(dist.reduce, c.tensor(DENSE), c.root, c.op())
    if not c.is_root:
        # Gloo leaves partial results in the other ranks' tensors.
        c.tensors.clear()


def _broadcast(c):
    c.call(dist.broadcast, c.tensor(DENSE), c.root)


def _all_gather(c):
    c.dtype = c.choose((c.dtype, torch.bool, torch.complex64))
    layouts = CONTIGUOUS if c.dtype.is_complex else READABLE
    c.call(dist.all_gather, c.list(WRITABLE, c.size), c.tensor(layouts))


def _all_gather_into_tensor(c):
    whole = c.tensor(CONTIGUOUS, c.rows(c.size))
    c.call(dist.all_gather_into_tensor, whole, c.tensor(WRITABLE))


def _gather(c):
    outputs = c.list(WRITABLE, c.size if c.is_root else 0)
    c.call(dist.gather, c.tensor(CONTIGUOUS), outputs or None, c.root)


def _scatter(c):
    inputs = c.list(CONTIGUOUS, c.size if c.is_root else 0)
    c.call(dist.scatter, c.tensor(CONTIGUOUS), inputs or None, c.root)


def _reduce_scatter_tensor(c):
    whole = c.tensor(CONTIGUOUS, c.rows(c.size))
    op = ReduceOp.SUM if GLOO_ONLY_SUMS_SCATTERED else c.op()
    c.call(dist.reduce_scatter_tensor, c.tensor(WRITABLE), whole, op, has_future=False)


def _all_to_all_single(c):
    rows = [[c.chance.randrange(3) for _ in c.members] for _ in c.members]
    mine = c.members.index(dist.get_rank())
    sent, received = rows[mine], [each[mine] for each in rows]
    output, data = (c.tensor(CONTIGUOUS, (sum(n), *c.shape[1:])) for n in (received, sent))
    c.call(dist.all_to_all_single, output, data, received, sent)


def _ring(c):
    if c.size > 1:
        mine, tag = c.members.index(dist.get_rank()), c.choose((0, 7))
        send = dist.P2POp(dist.isend, c.tensor(CONTIGUOUS), c.members[mine - 1], c.group, tag)
        peer = c.members[(mine + 1) % c.size]
        receive = dist.P2POp(dist.irecv, c.tensor(CONTIGUOUS), peer, c.group, tag)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()


def _barrier(c):
    c.call(dist.barrier)


def _functional(c):
    given, op = c.tensor(CONTIGUOUS, c.rows(c.size)), "sum" if GLOO_ONLY_SUMS_SCATTERED else "max"
    results = {
        "all_reduce": lambda: functional.all_reduce(given, "sum", c.group),
        "all_gather": lambda: functional.all_gather_tensor(given, 0, c.group),
        "reduce_scatter": lambda: functional.reduce_scatter_tensor(given, op, 0, c.group),
        "all_to_all": lambda: functional.all_to_all_single(given, None, None, c.group),
    }
    c.watch(results[c.choose(sorted(results))]() + 0)


def _autograd(c):
    c.dtype, c.shape = torch.float32, (2 * c.size, 2)
    leaf = c.tensor(("parameter",))
    results = {
        "all_reduce": lambda x: differentiable.all_reduce(x, group=c.group),
        "all_to_all": lambda x: differentiable.all_to_all_single(x * 0, x, group=c.group),
        "all_gather": lambda x: functional.all_gather_tensor_autograd(x, 0, c.group),
        "reduce_scatter": lambda x: functional.reduce_scatter_tensor_autograd(x, "sum", 0, c.group),
    }
    result = results[c.choose(sorted(results))](leaf * 2) * 1
    (result * c.values(result.shape)).sum().backward()
    c.watch(result.detach())


OPERATIONS = {
    each.__name__[1:]: each
    for each in (
        _all_reduce,
        _all_reduce_complex,
        _all_reduce_sparse,
        _all_reduce_coalesced,
        _reduce,
        _broadcast,
        _all_gather,
        _all_gather_into_tensor,
        _gather,
        _scatter,
        _reduce_scatter_tensor,
        _all_to_all_single,
        _ring,
        _barrier,
        _functional,
        _autograd,
    )
}
