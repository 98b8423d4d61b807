"""Each operation through torch.distributed, on every kind of tensor."""

import gc
import os
import subprocess
import sys
import time
import warnings
from datetime import timedelta
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.multiprocessing.reductions import StorageWeakRef

import ranklink.torch
from tests.library.torch.versions import since
from tests.tools.daemons import eventually, free_port
from tests.tools.inside import raises, resident_mib

SIZE = 3
DTYPES = (torch.float32, torch.bfloat16, torch.complex64, torch.int8, torch.bool)


def values(seed, dtype=torch.float32, rows=6):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 2 if dtype is torch.bool else 9, (rows, 5), generator=generator).to(
        dtype
    )


def strided(tensor):
    return tensor.t().contiguous().t()


def total(tensors):
    return torch.stack(tensors).sum(0).to(tensors[0].dtype)


def check_collectives(rank, dtype, rows, shape, async_op):
    def given(seed, blocks=1):
        return shape(values(seed, dtype, rows * blocks))

    def run(call, *arguments, **options):
        if work := call(*arguments, **options, async_op=async_op):
            work.wait()

    def same(found, expected):
        found, expected = (torch.cat(e) if isinstance(e, list) else e for e in (found, expected))
        assert torch.equal(found, expected), (dtype, rows, shape, async_op)

    everyone, wholes = ([given(r, blocks) for r in range(SIZE)] for blocks in (1, SIZE))
    own = [whole[rank * rows : (rank + 1) * rows] for whole in wholes]
    blocks = [shape(each) for each in wholes[rank].tensor_split(SIZE)]

    run(dist.all_reduce, out := given(rank))
    same(out, total(everyone))
    run(dist.reduce, out := given(rank), 1)
    same(out, total(everyone) if rank == 1 else given(rank))
    run(dist.broadcast, out := given(rank), 2)
    same(out, given(2))
    run(dist.all_gather, out := [given(9) for _ in range(SIZE)], given(rank))
    same(out, everyone)
    run(dist.all_gather_single, out := given(9, SIZE), given(rank))
    same(out, everyone)
    run(dist.gather, given(rank), out := [given(9) for _ in range(SIZE * (rank == 1))], 1)
    if out:
        same(out, everyone)
    run(dist.scatter, out := given(9), everyone if rank == 2 else None, 2)
    same(out, given(rank))
    run(dist.reduce_scatter, out := given(9), blocks)
    same(out, total(own))
    run(dist.reduce_scatter_single, out := given(9), wholes[rank])
    same(out, total(own))
    run(dist.all_to_all, out := [given(9) for _ in range(SIZE)], blocks)
    same(out, own)
    run(dist.all_to_all_single, out := given(9, SIZE), wholes[rank])
    same(out, own)
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    pair = [
        dist.P2POp(dist.isend, given(rank), after),
        dist.P2POp(dist.irecv, out := given(9), before),
    ]
    for work in dist.batch_isend_irecv(pair):
        work.wait()
    same(out, given(before))


def test_every_operation_on_every_kind_of_tensor(spawn, nodes):
    def rank(rank):
        for case in product(DTYPES, (0, 6), (torch.clone, strided), (False, True)):
            check_collectives(rank, *case)

    spawn(rank, SIZE, on=nodes)


def test_reduce_ops_and_uneven_lists(spawn):
    def rank(rank):
        for op, expected in {
            ReduceOp.AVG: 2,
            ReduceOp.PRODUCT: 6,
            ReduceOp.MIN: 1,
            ReduceOp.MAX: 3,
            ReduceOp.BAND: 0,
            ReduceOp.BOR: 3,
            ReduceOp.BXOR: 0,
        }.items():
            dist.all_reduce(out := torch.tensor(rank + 1), op)
            assert out == expected, op
        halved, whole = dist._make_nccl_premul_sum(0.5), torch.full([3], rank + 1.0)
        dist.reduce_scatter_single(out := torch.zeros(1), whole, halved)
        assert (out, whole[0]) == (3, rank + 1)
        dist.all_reduce(whole, halved)
        assert whole.tolist() == [3] * 3

        uneven = [torch.full([r], float(r)) for r in range(SIZE)]
        dist.all_gather(out := [torch.zeros(r) for r in range(SIZE)], uneven[rank])
        assert torch.cat(out).tolist() == [1, 2, 2]
        dist.reduce_scatter(out := torch.zeros(rank), uneven)
        assert out.tolist() == [3 * rank] * rank
        out = torch.zeros(SIZE * rank, 2)
        dist.all_to_all_single(out, torch.full([3, 2], rank + 0.0), [rank] * SIZE, [0, 1, 2])
        assert out[:, 1].tolist() == sorted([0, 1, 2] * rank)

    spawn(rank, SIZE)


def test_coalesced_object_and_functional_collectives(spawn):
    def rank(rank):
        warnings.simplefilter("ignore", FutureWarning)
        mine, world = torch.tensor([rank + 1.0, 0]), dist.group.WORLD
        pair = [mine.clone(), torch.ones(3)]
        dist.all_reduce_coalesced(pair, async_op=True).wait()
        with dist._coalescing_manager():
            for each in pair:
                dist.all_reduce(each)
        assert torch.cat(pair).tolist() == [6, 0, 4, 4, 4]
        out = [[torch.zeros(2), torch.zeros(3)] for _ in range(2)]
        dist.all_gather_coalesced(out, [mine, pair[1]])
        assert torch.cat(out[1]).tolist() == [2, 0, 4, 4, 4]

        dist.all_gather_object(objects := [None] * 2, {"rank": rank})
        dist.broadcast_object_list(words := [f"from {rank}"], 1)
        assert (objects, words) == ([{"rank": 0}, {"rank": 1}], ["from 1"])
        dist.send_object_list(["x"], 0) if rank else dist.recv_object_list(words, 1)
        assert rank or words == ["x"]

        results = [
            functional.all_reduce(mine, "sum", world),
            functional.all_gather_tensor(mine, 0, world),
            functional.reduce_scatter_tensor(mine, "avg", 0, world),
            functional.all_to_all_single(mine, None, None, world),
            functional.broadcast(mine, 1, world),
        ]
        return [(result + 0).tolist() for result in results]

    assert spawn(rank) == [
        [[3, 0], [1, 0, 2, 0], [1.5], [1, 2], [2, 0]],
        [[3, 0], [1, 0, 2, 0], [0], [0, 0], [2, 0]],
    ]


def test_coalescing_for_a_device_waits_for_all_that_it_holds(spawn):
    def rank(rank):
        mine, theirs, cpu = strided(values(rank)), strided(values(9)), torch.device("cpu")
        with dist._coalescing_manager(device=cpu, async_ops=True) as batch:
            dist.isend(mine, 1 - rank)
            dist.irecv(theirs, 1 - rank)
            dist.all_reduce(both := strided(values(rank)))
        batch.wait()
        assert torch.equal(theirs, values(1 - rank))
        assert torch.equal(both, mine + theirs)
        with dist._coalescing_manager(device=cpu):
            dist.all_reduce(both)
        assert torch.equal(both, 2 * (mine + theirs))

    spawn(rank)


def test_checkpoints_are_saved_in_the_background_and_broadcast(spawn, scratch):
    def rank(rank):
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

        model, state = torch.nn.Linear(5, 6, bias=False), {"weight": values(0)}
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, {} if rank else state, options=options)
        assert torch.equal(model.weight, values(0))
        checkpoint.async_save(model.state_dict(), checkpoint_id=scratch / "saved").result()
        checkpoint.load(state := {"weight": values(1)}, checkpoint_id=scratch / "saved")
        assert torch.equal(state["weight"], values(0))

    spawn(rank)


def test_tags_any_source_and_subgroups(spawn, nodes):
    def rank(rank):
        odd, inbox = dist.new_group([1, 3]), torch.zeros(1)
        if rank == 1:
            works = [dist.isend(torch.tensor([float(tag)]), 3, odd, tag) for tag in (5, 6)]
            for work in works:
                work.get_future().wait()
        elif rank == 3:
            assert [(dist.recv(inbox, None, odd, tag), inbox.item()) for tag in (6, 5)] == [
                (1, 6),
                (1, 5),
            ]
        if rank % 2:
            assert (ranklink.torch.group(odd).rank, odd.name()) == (rank // 2, "ranklink")
            dist.destroy_process_group(odd)
        mesh = dist.init_device_mesh("cpu", (2, 2))
        dist.all_reduce(value := torch.tensor(rank), group=mesh.get_group(0))
        return value.item()

    assert spawn(rank, 4, on=nodes) == [2, 4, 2, 4]


def test_tensors_that_are_not_plain_memory(spawn):
    def rank(rank):
        dist.all_reduce(weight := torch.ones(2, requires_grad=True))
        dist.all_reduce(sparse := torch.eye(2)[rank].to_sparse())
        dist.reduce(conjugate := torch.tensor([1j]).conj(), 0)
        with torch.inference_mode():
            future = dist.all_reduce(kept := strided(torch.ones(2, 2)), async_op=True).get_future()
        assert future.wait()[0].sum() == kept.sum() == 8
        with raises(ranklink.InvalidArgument, "'band'", "float32"):
            dist.all_reduce(weight, ReduceOp.BAND)
        return weight.tolist(), sparse.to_dense().tolist(), conjugate.item()

    assert spawn(rank) == [([2, 2], [1, 1], -2j), ([2, 2], [1, 1], -1j)]


def test_a_broadcast_between_forward_and_backward_leaves_autograd_alone(spawn):
    """DDP broadcasts a model's buffers then."""

    def rank(rank):
        scale = torch.full([2, 3, 2, 2], rank + 1.0).contiguous(memory_format=torch.channels_last)
        loss = (scale * (weight := torch.ones(1, requires_grad=True))).sum()
        dist.broadcast(scale, 0)
        loss.backward()
        return weight.grad.item(), scale.is_contiguous(memory_format=torch.channels_last)

    assert spawn(rank) == [(24, True)] * 2


def test_expanded_tensors_replicas_and_small_floats(spawn):
    def rank(rank):
        dist.all_reduce(expanded := torch.tensor([rank + 1.0, 5]).expand(3, 2))
        replicas = [torch.tensor([rank + 1.0]), torch.tensor([10.0])]
        dist.group.WORLD.allreduce(replicas).wait()
        small = torch.full([2], rank + 1.0).to(torch.float8_e4m3fn)
        dist.all_gather_single(both := small.new_empty(4), small)
        return (
            expanded.tolist(),
            expanded.stride(),
            torch.cat(replicas).tolist(),
            both.float().tolist(),
        )

    assert spawn(rank) == [([[3, 10]] * 3, (0, 1), [23, 23], [1, 1, 2, 2])] * 2


def test_a_barrier_leaves_earlier_results_in_place(spawn):
    def rank(rank):
        tensors = [strided(torch.ones(2, 2)) for _ in range(4)] + [torch.ones(1).to_sparse()]
        for each in tensors:
            dist.all_reduce(each, async_op=True)
        dist.barrier()
        return [each.to_dense().min().item() for each in tensors]

    assert spawn(rank) == [[2] * 5] * 2


def test_an_input_may_overlap_any_part_of_an_output(spawn):
    def rank(rank):
        x = [torch.arange(4.0) + 10 * rank for _ in range(6)]
        dist.reduce_scatter_single(x[0][:2], x[0])
        dist.reduce_scatter(x[1][:2], list(x[1].chunk(2)))
        dist.all_gather(list(x[2].chunk(2)), x[2][:2])
        dist.all_gather_single(x[3], x[3][1:3])
        dist.all_to_all_single(x[4], x[4])
        dist.scatter(x[5][2:], None if rank else list(x[5].chunk(2)), 0)
        return [each.tolist() for each in (x[0][:2], x[1][:2], *x[2:5], x[5][2:])]

    gathered = [[0, 1, 10, 11], [1, 2, 11, 12]]
    assert spawn(rank) == [
        [[10, 12], [10, 12], *gathered, [0, 1, 10, 11], [0, 1]],
        [[14, 16], [14, 16], *gathered, [2, 3, 12, 13], [2, 3]],
    ]


def test_inputs_of_all_to_all_and_gather_single_may_overlap_the_outputs(spawn):
    def rank(rank):
        x = [torch.arange(4.0) + 10 * rank for _ in range(4)]
        dist.all_to_all(list(x[0].chunk(2)), list(x[0].chunk(2)))
        dist.all_to_all(list(x[1].chunk(2)), [x[1][1:3], x[1][:2]])
        dist.group.WORLD.gather_single(x[2], x[2][1:3], 0).wait()
        dist.group.WORLD.gather_single(x[3], x[3][2:], 1).wait()
        return [each.tolist() for each in x]

    assert spawn(rank) == [
        [[0, 1, 10, 11], [1, 2, 11, 12], [1, 2, 11, 12], [0, 1, 2, 3]],
        [[2, 3, 12, 13], [0, 1, 10, 11], [10, 11, 12, 13], [2, 3, 12, 13]],
    ]


def test_tensors_that_wrap_others(spawn):
    def rank(rank):
        from torch.distributed.tensor import Shard, distribute_tensor

        mesh = dist.init_device_mesh("cpu", (2,))
        sharded = distribute_tensor(values(0, rows=5), mesh, [Shard(0)])
        assert torch.equal((sharded * 2).full_tensor(), values(0, rows=5) * 2)
        with raises(ranklink.InvalidArgument, "DTensor", "to_local()"):
            dist.all_reduce(sharded)
        dist.all_reduce(lazy := functional.all_reduce(torch.ones(2), "sum", mesh))

        @torch.compile(backend="aot_eager", fullgraph=True)
        def compiled(tensor):
            return functional.all_reduce(tensor * 2, "sum", dist.group.WORLD) + 1

        return lazy.tolist(), compiled(torch.ones(1)).item()

    assert spawn(rank) == [([4, 4], 5)] * 2


def test_the_short_forms_of_a_process_group_s_methods(spawn):
    def rank(rank):
        world, minute = dist.group.WORLD, timedelta(minutes=1)
        mine = [torch.tensor([rank + 2.0]) for _ in range(6)]
        world.reduce(mine[0], 1).wait()
        world.reduce(mine[1], 1, ReduceOp.PRODUCT, minute).wait()
        assert world.reduce(mine[2], root=0, op=ReduceOp.MAX).result()[0] is mine[2]
        world.allreduce(tensor=mine[3], op=ReduceOp.MIN, timeout=minute).wait()
        world.broadcast(mine[4], root=1).wait()
        world.scatter(mine[5], [torch.zeros(1), torch.ones(1)], 1).wait()
        world.all_gather_single(input=mine[5], output=(both := torch.ones(2))).wait()
        world.barrier(minute).wait()
        for work in [
            world.send(tensors=[both[rank:][:1] + 7], dstRank=1 - rank, tag=1),
            world.recv(tensors=[theirs := torch.zeros(1)], srcRank=1 - rank, tag=1),
        ]:
            work.wait()
        with raises(TypeError, "op, timeout"):
            world.allreduce(both, root=1)
        return torch.cat([*mine, both, theirs]).tolist()

    assert spawn(rank) == [[2, 2, 3, 2, 3, 0, 0, 1, 8], [5, 6, 3, 2, 3, 1, 0, 1, 7]]


@since(2, 12)
def test_groups_in_any_order_and_made_by_their_members_alone(spawn):
    def rank(rank):
        backwards = dist.new_group([2, 1, 0], sort_ranks=False)
        dist.all_gather_single(order := torch.zeros(3), torch.tensor([rank + 0.0]), backwards)
        if rank:
            dist.all_reduce(order, group=dist.new_group([2, 1], use_local_synchronization=True))
        return order.tolist()

    assert spawn(rank, 3) == [[2, 1, 0], [4, 2, 0], [4, 2, 0]]


def test_a_world_of_one(spawn):
    def rank(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        model(torch.ones(2)).backward()
        dist.all_gather_object(objects := [None], "alone")
        dist.reduce_scatter_single(out := torch.zeros(2), torch.ones(2), ReduceOp.AVG)
        return model.module.bias.grad.item(), objects, out.tolist()

    assert spawn(rank, 1) == [(1, ["alone"], [1, 1])]


@since(2, 7)
def test_work_outlives_the_caller_s_references_and_then_frees_its_tensors(spawn):
    def rank(rank):
        tensors = [torch.ones(1 << 20) for _ in range(3)]
        storages = [StorageWeakRef(each.untyped_storage()) for each in tensors]
        futures = [dist.all_reduce(tensors.pop(), async_op=True).get_future() for _ in range(2)]
        dist.isend(tensors.pop(), 1 - rank)
        gc.collect(0)
        gc.disable()
        dist.recv(inbox := torch.zeros(1 << 20), 1 - rank)
        assert [inbox.min(), *(future.wait()[0].min() for future in futures)] == [1, 2, 2]
        del futures
        dist.barrier()
        eventually(lambda: all(each.expired() for each in storages))

    spawn(rank)


def test_contiguous_tensors_are_not_copied(spawn):
    def rank(rank):
        parts = [torch.ones(16 << 20) for _ in range(2)]
        before = resident_mib()
        works = [dist.all_gather(parts, parts[rank], async_op=True)]
        works.append(dist.all_reduce(parts[0], async_op=True))
        for work in works:
            work.wait()
        return resident_mib() - before

    assert max(spawn(rank)) < 16


def test_a_callback_may_wait_for_a_collective_of_its_own(spawn):
    def rank(rank):
        def again(done):
            return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0].item()

        return dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait()

    assert spawn(rank) == [4, 4]


def test_work_ends_while_the_caller_computes(spawn, flags):
    def rank(rank):
        if rank:
            flags.wait("started")
        work = dist.all_reduce(value := torch.ones(1 << 20), async_op=True)
        future = work.get_future()
        assert rank or not (work.is_completed() or future.done())
        flags.set("started")
        while not future.done():
            torch.ones(64, 64) @ torch.ones(64, 64)
        return work.is_completed(), work.is_success(), value.min().item()

    assert spawn(rank) == [(True, True, 2)] * 2


@pytest.mark.parametrize("stale", [False, True])
def test_a_store_serves_one_group_after_another(start, scratch, nodes, stale):
    def rank(rank, init):
        generations = []
        for _ in range(3):
            init()
            generations.append(ranklink.torch.group()._member.job.roster.generation)
            dist.destroy_process_group()
        return generations

    if stale:
        killed = start(lambda rank, init: init(), ranks=[0], on=nodes)
        store = scratch / "store"
        eventually(lambda: store.exists() and b"secret" in store.read_bytes())
        killed.ranks[0].kill()
    first, second = start(rank, on=nodes).results()
    assert first == second
    assert len(set(first)) == 3


@pytest.mark.parametrize("method", ["tcp", "env"])
def test_rank_0_may_serve_the_store_and_come_late(start, flags, method):
    def rank(rank, _init):
        for turn, port in enumerate(ports):
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            flags.meet(f"turn{turn}", rank, range(2))
            time.sleep(0.1 * (rank == 0))
            url = f"tcp://127.0.0.1:{port}" if method == "tcp" else "env://"
            dist.init_process_group("ranklink", url, world_size=2, rank=rank)
            dist.all_reduce(value := torch.tensor(rank + 1))
            assert value == 3
            dist.destroy_process_group()

    ports = [free_port(), free_port()]
    start(rank).results()


def test_a_group_of_ours_within_a_gloo_job(start):
    def rank(rank, init):
        init("gloo")
        with raises(ranklink.InvalidArgument, "the back end 'ranklink'"):
            ranklink.torch.group()
        pair, value = dist.new_group([0, 2], backend="ranklink"), torch.tensor(rank)
        if rank != 1:
            dist.all_reduce(value, group=pair)
        dist.all_reduce(value)
        dist.destroy_process_group()
        return value.item()

    assert start(rank, 3).results() == [5] * 3


def test_the_library_alone_never_loads_pytorch():
    code = "import sys, ranklink, ranklink.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
