"""PyTorch's compiler, transforms and debugging tools see this back end as they see Gloo."""

import logging
import warnings
from datetime import timedelta
from operator import attrgetter

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

import ranklink
from ranklink.torch._version import VERSION
from tests.library.torch.versions import since
from tests.tools.inside import raises


@pytest.fixture
def beside_gloo(spawn):
    """Runs `function(rank, group)` on both back ends, and returns the results that they share."""

    def run(function, size=2, **options):
        def rank(rank):
            warnings.simplefilter("ignore")
            theirs = function(rank, dist.new_group(backend="gloo"))
            ours = function(rank, dist.group.WORLD)
            assert ours == theirs, (ours, theirs)
            return ours

        return spawn(rank, size, **options)

    return run


def every_operation(rank, group):
    mine, peer = torch.full([2], rank + 1.0), 1 - rank
    made = [mine.clone() for _ in range(6)]
    dist.all_reduce(made[0], dist.ReduceOp.MAX, group)
    dist.broadcast(made[1], 1, group, async_op=True).wait()
    dist.reduce(mine.clone(), 0, group=group)
    dist.all_gather(parts := [mine.clone(), mine.clone()], mine, group)
    dist.all_gather_into_tensor(whole := torch.zeros(4), mine, group)
    dist.reduce_scatter_tensor(made[2], whole, group=group)
    dist.all_to_all_single(made[3], mine, group=group)
    dist.gather(mine, parts if rank == 0 else None, 0, group)
    dist.scatter(made[4], parts if rank == 0 else None, 0, group)
    sending = dist.isend(mine, peer, group)
    assert dist.recv(made[5], group=group) == peer
    sending.wait()
    dist.barrier(group)
    return torch.cat([*made, *parts, whole]).tolist()


def test_comm_debug_mode_counts_each_operation(beside_gloo):
    def counted(rank, group):
        from torch.distributed.tensor.debug import CommDebugMode

        with CommDebugMode() as mode:
            values = every_operation(rank, group)
            functional.all_reduce(torch.ones(1), "sum", group).wait()
        return {str(op): count for op, count in mode.get_comm_counts().items()}, values

    counts, _ = beside_gloo(counted)[0]
    assert counts["c10d.allreduce_"] == counts["c10d_functional.all_reduce"] == 1
    assert sum(counts.values()) >= 10


def test_the_profiler_records_each_operation(start):
    def rank(rank, init):
        init()
        seen = []
        for group in (dist.new_group(backend="gloo"), None):
            with torch.profiler.profile(record_shapes=True) as profile:
                values = every_operation(rank, group)
            names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
            seen.append((names, values))
        (own,) = (event for event in profile.events() if event.name == "ranklink:all_reduce")
        return seen, own.input_shapes

    for (theirs, ours), shapes in start(rank).results(quiet=False):
        assert ours == theirs
        assert (len(ours[0]), shapes) == (12, [[2]])


@since(2, 7)
def test_fake_tensors_move_no_data(spawn):
    def rank(rank):
        warnings.simplefilter("ignore", FutureWarning)
        import torch.distributed._tools.fake_collectives
        from torch._subclasses import FakeTensorMode

        # Only one rank calls, so a real collective would time out.
        if rank:
            with FakeTensorMode():
                dist.all_reduce(torch.ones(1 << 40))
                dist.all_gather_into_tensor(torch.ones(8), torch.ones(4), async_op=True).wait()
                assert functional.all_gather_tensor(torch.ones(3), 0, dist.group.WORLD).shape == (
                    6,
                )
        dist.all_reduce(value := torch.ones(1))
        return value.item()

    assert spawn(rank) == [2, 2]


def test_torch_func_goes_through_collectives(beside_gloo):
    def transformed(rank, group):
        class Summed(torch.autograd.Function):
            @staticmethod
            def forward(tensor):
                dist.all_reduce(total := tensor.clone(), group=group)
                return total

            @staticmethod
            def setup_context(*_):
                pass

            @staticmethod
            def backward(_, gradient):
                return Summed.apply(gradient)

        def loss(weights):
            dist.all_reduce(scale := weights.detach() * 2, group=group)
            return (Summed.apply(weights * scale) ** 2).sum()

        return torch.func.grad(loss)(torch.tensor([rank + 1.0, 2])).tolist()

    assert beside_gloo(transformed)[0] == [432, 2048 // 2]


def test_compiled_functions_never_trace_the_back_end(beside_gloo):
    def compiled(rank, group):
        from torch._dynamo.testing import CompileCounterWithBackend

        def whole(tensor):
            dist.all_reduce(total := tensor * dist.get_world_size(group), group=group)
            dist.all_gather_into_tensor(everyone := tensor.new_empty(4), total, group)
            dist.reduce_scatter_tensor(total, everyone + dist.get_rank(group), group=group)
            return total

        def with_breaks(tensor):
            work = dist.all_reduce(total := tensor.t() * 2, group=group, async_op=True)
            other = tensor.sin().round()
            work.wait()
            dist.barrier(group)
            dist.broadcast(other, 0, group)
            for work in (
                dist.isend(total.t(), 1 - rank, group),
                dist.irecv(other, 1 - rank, group),
            ):
                work.wait()
            return total + other

        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        given = torch.full([2, 2], rank + 1.0)
        results = [torch.compile(whole, backend=counter, fullgraph=True)(given[0])]
        results += [torch.compile(with_breaks, backend=counter)(given) for _ in range(2)]
        # Older Dynamo breaks the graph once more at a Work that is written in Python.
        return [each.tolist() for each in results], VERSION >= (2, 13) and counter.frame_count

    assert beside_gloo(compiled)[0][0][0] == [13, 13]


def trained(model, rank, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.full([2, 4], rank + step + 1.0)).sum().backward()
        optimizer.step()
    return [getattr(p, "full_tensor", p.detach)().tolist() for p in model.parameters()]


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"] if VERSION >= (2, 8) else ["ddp"])
def test_compiled_models_train_as_on_gloo(beside_gloo, kind):
    def train(rank, group):
        from torch.distributed.fsdp import fully_shard

        # On any back end, Dynamo warns that it ignores DDP's own profiler calls.
        torch._logging.set_logs(dynamo=logging.ERROR)
        torch.compiler.reset()
        if kind == "ddp":
            model = DistributedDataParallel(layers(), process_group=group)
        else:
            model = fully_shard(layers(), mesh=dist.DeviceMesh.from_group(group, "cpu"))
        return trained(torch.compile(model, backend="aot_eager"), rank)

    first, second = beside_gloo(train)
    assert first == second


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
def test_the_built_in_ddp_hooks(beside_gloo, hook):
    def train(rank, group):
        model = DistributedDataParallel(layers(), process_group=group)
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        return trained(model, rank), model._get_ddp_logging_data()["comm_hook"]

    first, second = beside_gloo(train)
    assert first == second


def test_the_operators_that_compiled_graphs_use(beside_gloo):
    def operators(rank, group):
        # cloudpickle cannot save a function that names torch.ops.
        namespace, mine = attrgetter("ops._c10d_functional")(torch), torch.full([2], rank + 1.0)
        namespace.all_gather_into_tensor_out(
            mine, 2, group.group_name, out=(whole := torch.zeros(4))
        )
        namespace.wait_tensor(whole)
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(strided := torch.ones(2, 2).t(), group=group, async_op=True)
            namespace.wait_tensor(strided)
        return whole.tolist(), strided.tolist()

    assert beside_gloo(operators)[0] == ([1, 1, 2, 2], [[2, 2], [2, 2]])


@since(2, 7)
def test_sequence_numbers_and_the_store(beside_gloo):
    def asked(rank, group):
        before = group._get_sequence_number_for_group()
        dist.all_reduce(torch.ones(1), group=group)
        dist.barrier(group)
        count = group._get_sequence_number_for_group() - before
        group.get_group_store().set(f"from {rank}", str(rank))
        return count, group.get_group_store().get(f"from {1 - rank}")

    assert beside_gloo(asked) == [(2, b"1"), (2, b"0")]


def test_set_pg_timeout_shortens_later_waits(spawn, flags):
    def rank(rank):
        warnings.simplefilter("ignore", FutureWarning)
        dist.barrier()
        if rank == 0:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
            with raises(ranklink.Timeout, "timed out after 0.2", ranks=[1]):
                dist.barrier()
            flags.set("failed")
        flags.wait("failed")

    spawn(rank)


@pytest.mark.parametrize("wait_all_ranks", [False, True])
def test_monitored_barrier_names_the_absent_and_breaks_nothing(spawn, flags, wait_all_ranks):
    def rank(rank):
        dist.monitored_barrier()
        if rank < 2:
            who = "Ranks 2, 3" if wait_all_ranks and rank == 0 else "Rank"
            with raises(RuntimeError, who, "failed to pass monitoredBarrier", ranks=[2, 3]):
                dist.monitored_barrier(None, timedelta(seconds=0.5), wait_all_ranks)
            flags.set(f"failed{rank}")
        flags.wait("failed0", "failed1")
        dist.all_reduce(value := torch.ones(1))
        return value.item()

    assert spawn(rank, 4) == [4] * 4


def test_debug_detail_compares_shapes(start):
    def rank(rank, init):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        init()
        values = every_operation(rank, None), trained(DistributedDataParallel(layers()), rank)
        with raises(ranklink.Mismatch, "Detected mismatch", "[2, 3]", "[3, 2]", ranks=[0, 1]):
            dist.all_reduce(torch.ones((3, 2) if rank else (2, 3)))
        return values[1]

    first, second = start(rank).results(quiet=False)
    assert first == second
