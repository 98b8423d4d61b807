"""Each operation of the PyTorch back end on a device, in the order of its caller's streams."""

import warnings
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import ranklink
from tests.devices import accelerator
from tests.devices.tensors import late
from tests.devices.torch_ranks import LATE, behind_a_callback, in_default_group
from tests.tools.daemons import eventually
from tests.tools.inside import raises


@pytest.fixture
def spawn(launch, scratch):
    return partial(in_default_group, launch, scratch)


def strided(tensor):
    return tensor.t().contiguous().t()


def calls(rank, size):
    """For each operation: the rows of each of its tensors, and a call on those tensors."""
    world, each, after, before = dist.group.WORLD, [2] * size, (rank + 1) % size, (rank - 1) % size
    halved, uneven = dist._make_nccl_premul_sum(0.5), [*range(1, size + 1)]
    root = lambda blocks: [*blocks] if rank == 1 else []  # noqa: E731

    def exchange(out, data, source, target):
        with dist._coalescing_manager(device=out.device, async_ops=True) as batch:
            world.recv([out], source)
            world.send([data], target)
        return batch.works[0]

    def collective(function, arguments):
        return lambda *tensors, **how: function(*arguments(*tensors), **how)

    return {
        name: (rows, collective(getattr(dist, name.split()[0]), arguments))
        for name, (rows, arguments) in {
            "all_reduce": ([2], lambda x: [x]),
            "all_reduce scaled": ([2], lambda x: [x, halved]),
            "reduce": ([2], lambda x: [x, 1]),
            "broadcast": ([2], lambda x: [x, 1]),
            "all_gather": ([2, *each], lambda x, *out: [[*out], x]),
            "all_gather uneven": ([rank + 1, *uneven], lambda x, *out: [[*out], x]),
            "all_gather_single": ([2 * size, 2], lambda *both: both),
            "gather": ([2, *each], lambda x, *out: [x, root(out), 1]),
            "scatter": ([2, *each], lambda out, *x: [out, root(x), 1]),
            "reduce_scatter": ([2, *each], lambda out, *x: [out, [*x]]),
            "reduce_scatter uneven": ([rank + 1, *uneven], lambda out, *x: [out, [*x]]),
            "reduce_scatter_single": ([2, 2 * size], lambda *both: [*both, dist.ReduceOp.AVG]),
            "all_to_all": (each * 2, lambda *x: [[*x[:size]], [*x[size:]]]),
            "all_to_all in place": (each, lambda *x: [[*x], [*x]]),
            "all_to_all_single": ([2 * size] * 2, lambda *both: both),
        }.items()
    } | {
        "replicas": ([2, 2], lambda *x, async_op: world.allreduce([*x])),
        "gather_single": ([2 * size, 2], lambda *x, async_op: world.gather_single(*x, 1)),
        "messages": ([2, 2], lambda *x, async_op: exchange(*x, before, after)),
        "messages to itself": ([2, 2], lambda *x, async_op: exchange(*x, rank, rank)),
    }


def on_the_device(call, values, how, streams):
    """The inputs come late on one side stream, and the results are read on the other."""
    producer, consumer = streams
    with producer:
        ready = [each.to("sim") for each in values]
        tensors = [torch.zeros_like(each) for each in ready]
        accelerator.delay(LATE)
        for tensor, each in zip(tensors, ready, strict=True):
            tensor.copy_(each)
        with behind_a_callback() if how == "queued" else nullcontext():
            work = call(*tensors, async_op=how != "blocking")
        if how == "blocking":
            assert not work or work.wait()
            return [each.cpu() for each in tensors]
        # A copy into a result is queued behind this.
        accelerator.delay(LATE)
    with consumer:
        if how == "future":
            return work.get_future().then(lambda _: [each + 0 for each in tensors]).wait()
        work.wait()
        return [each.cpu() for each in tensors]


@pytest.mark.parametrize(("size", "node_count"), [(2, 1), (3, 2)])
def test_every_operation_gives_what_it_does_on_the_host(spawn, nodes, size, node_count):
    def rank(rank):
        torch.manual_seed(rank)
        streams = torch.Stream(), torch.Stream()
        cases = (torch.clone, strided), ("blocking", "async", "future", "queued")
        for (name, (rows, call)), shape, how in product(calls(rank, size).items(), *cases):
            values = [shape(torch.randint(1, 9, (each, 3)) * 6.0) for each in rows]
            expected = [each.clone() for each in values]
            call(*expected, async_op=True).wait()
            found = on_the_device(call, values, how, streams)
            with streams[1]:
                found = [each.cpu().tolist() for each in found]
            assert found == [each.tolist() for each in expected], (name, shape, how)

    spawn(rank, size, on=nodes[:node_count])


def test_an_operation_waits_for_no_work_that_was_queued_after_its_call(spawn):
    def rank(rank):
        totals = []
        for context in (nullcontext, behind_a_callback):
            tensor = late(torch.full([4], rank + 1.0))
            with context():
                work = dist.all_reduce(tensor, async_op=True)
                release = accelerator.hold()
            with torch.Stream():
                totals.append(work.get_future().wait()[0].sum().item())
                work.wait()
                totals.append(tensor.sum().item())
            release()
        return totals

    assert spawn(rank) == [[12] * 4] * 2


def test_a_temporary_is_not_reused_before_it_has_been_copied_back(spawn):
    def rank(_rank):
        tensor, busy = late(strided(torch.ones(2, 2))), torch.Stream()
        work = dist.all_reduce(tensor, async_op=True)
        with busy:
            release = accelerator.hold()
            work.wait()
        del work
        scribbles = [torch.full([4], 7.0, device="sim") for _ in range(8)]
        assert torch.cat(scribbles).sum() == 7 * 32
        release()
        with busy:
            return tensor.tolist()

    assert spawn(rank) == [[[2, 2], [2, 2]]] * 2


def test_a_rank_that_is_alone_still_orders_its_streams(spawn):
    def rank(_rank):
        found = []
        for call in (dist.all_reduce, partial(dist.broadcast, src=0), partial(dist.reduce, dst=0)):
            work = call(tensor := late(torch.ones(1)).add_(len(found) + 1), async_op=True)
            with torch.Stream():
                work.wait()
                found.append(tensor.item())
        return found

    assert spawn(rank, 1) == [[2, 3, 4]]


def test_what_a_callback_queues_comes_before_its_future(spawn):
    def rank(rank):
        def again(done):
            accelerator.delay(LATE)
            doubled = done.value()[0] * 2
            tensor = dist.all_reduce(doubled, async_op=True).get_future().wait()[0]
            accelerator.delay(LATE)
            return tensor.add_(1)

        with behind_a_callback():
            work = dist.all_reduce(late(strided(torch.ones(2, 2))), async_op=True)
            future = work.get_future().then(again)
        with torch.Stream():
            return future.wait().tolist()

    assert spawn(rank) == [[[9, 9], [9, 9]]] * 2


def test_a_message_to_itself_may_change_stream_device_and_location(spawn):
    def rank(_rank):
        world, found = dist.group.WORLD, []
        for device, receives_first in product(("sim:0", "sim:1", "cpu"), (False, True)):
            sender, receiver = torch.Stream("sim:0"), torch.Stream("sim:0")
            with receiver:
                inbox = torch.zeros(4, device=device)
                accelerator.delay(0.04 * receives_first)
                work = world.recv([inbox], 0) if receives_first else None
            with sender:
                data = late(torch.ones(4)).add_(10 + len(found))
                world.send([data], 0).wait()
                data.fill_(2)
            with receiver:
                work = work or world.recv([inbox], 0)
            with sender:
                # One of these would take the memory of the message, were it free already.
                scribbles = [torch.full([4], 3.0, device="sim:0") for _ in range(4)]
                work.wait()
                found.append(inbox.tolist())
            del scribbles
        return found

    assert spawn(rank, 1) == [[[11 + n] * 4 for n in range(6)]]


def test_a_barrier_and_is_completed_leave_results_in_place(spawn):
    def rank(_rank):
        tensors = [late(shape(torch.ones(512, 512))) for shape in (torch.clone, strided) * 2]
        accelerator.lag(LATE)
        for each in tensors:
            dist.all_reduce(each, async_op=True)
        dist.barrier()
        found = [each.cpu().min().item() for each in tensors]
        work = dist.all_reduce(tensors[1], async_op=True)
        accelerator.delay(5 * LATE)
        with torch.Stream():
            eventually(work.is_completed)
            return [*found, tensors[1].cpu().min().item()]

    assert spawn(rank) == [[2, 2, 2, 2, 4]] * 2


def test_sparse_tensors_mixed_locations_and_tensors_that_are_not_plain(spawn):
    def rank(rank):
        from tests.devices.accelerator import sparse

        sparse.install()
        found, entries = [], partial(torch.sparse_coo_tensor, size=[3], check_invariants=False)
        for op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MAX):
            with torch.Stream():
                tensor = entries(torch.tensor([[rank, 2]]).to("sim"), late(torch.ones(2)))
                work = dist.all_reduce(tensor, op, async_op=True)
            work.wait()
            assert (tensor.is_sparse, tensor.device.type) == (True, "sim")
            found.append(tensor.cpu().to_dense().tolist())

        dist.all_reduce(mixed := late(torch.ones(2)) if rank else torch.ones(2))
        dist.all_reduce(weight := late(torch.ones(2)).requires_grad_())
        dist.group.WORLD.allreduce(conjugate := late(torch.tensor([1j])).conj()).wait()
        dist.all_reduce(expanded := late(torch.ones(1)).expand(2))
        dist.all_reduce(half := late(torch.ones(2, dtype=torch.bfloat16)))
        dist.all_reduce(torch.empty(0, device="sim"))
        opaque = late(torch.full([1], 2 * rank, dtype=torch.uint8))
        dist.broadcast(opaque.view(torch.bits8), 1)
        others = mixed, weight, expanded, half, opaque
        return (
            found,
            {*(value for each in others for value in each.tolist())},
            conjugate.cpu().item(),
        )

    assert spawn(rank) == [([[1, 1, 2], [0.5, 0.5, 1], [1, 1, 1]], {2}, -2j)] * 2


def functional_operators():
    """A rank's function cannot name `torch.ops`, which does not pickle."""
    return torch.ops._c10d_functional


@pytest.mark.parametrize("backend", ["ranklink", "sim:ranklink", "cpu:gloo,sim:ranklink"])
def test_object_and_functional_collectives_in_a_group_that_is_bound(spawn, backend):
    def rank(rank):
        warnings.simplefilter("ignore", FutureWarning)
        world, device = dist.group.WORLD, torch.device("sim", rank)
        assert world.bound_device_id == device
        assert device.type in {each.type for each in world._device_types}
        dist.barrier()
        dist.barrier(device_ids=[rank])
        dist.all_gather_object(objects := [None] * 2, {"rank": rank})
        dist.broadcast_object_list(words := [f"from {rank}"], 1, device=device)
        assert (objects, words) == ([{"rank": 0}, {"rank": 1}], ["from 1"])
        alone = dist.new_group([1])
        assert (
            alone.bound_device_id == device if rank else alone == dist.GroupMember.NON_GROUP_MEMBER
        )

        operators, mine = functional_operators(), partial(late, torch.tensor([rank + 1.0, 0]))
        compiled = torch.compile(
            lambda tensor: functional.all_reduce(tensor * 2, "sum", world) + 1,
            backend="aot_eager",
            fullgraph=True,
        )
        with torch.Stream():
            out = torch.zeros(4, device=device)
            results = [
                functional.all_reduce(mine(), "sum", world),
                functional.all_gather_tensor(mine(), 0, world),
                functional.reduce_scatter_tensor(mine(), "avg", 0, world),
                functional.all_to_all_single(mine(), None, None, world),
                functional.broadcast(mine(), 1, world),
                operators.all_gather_into_tensor_out(mine(), 2, world.group_name, out=out),
                compiled(mine()) if backend == "ranklink" else late(torch.tensor([7.0, 1])),
            ]
            return [operators.wait_tensor(result).tolist() for result in results]

    assert spawn(rank, backend=backend, bound=True) == [
        [[3, 0], [1, 0, 2, 0], [1.5], [1, 2], [2, 0], [1, 0, 2, 0], [7, 1]],
        [[3, 0], [1, 0, 2, 0], [0], [0, 0], [2, 0], [1, 0, 2, 0], [7, 1]],
    ]


def test_an_accelerator_that_is_loaded_later_is_served_but_keeps_its_own_default(launch):
    def main():
        assert "ranklink" in dist.Backend.backend_list
        assert "sim" not in str(dist.BackendConfig("ranklink"))
        accelerator.install()
        assert str(dist.BackendConfig("ranklink")) == "cpu:ranklink,cuda:ranklink,sim:ranklink"
        dist.Backend.register_backend("simccl", print, devices=["sim"])
        assert dist.get_default_backend_for_device("sim") == "simccl"
        assert "ranklink" not in dist.Backend.default_device_backend_map.values()

    launch(main, 1, setup=accelerator.load)


@pytest.mark.parametrize("how", ["blocking", "future", "queued", "before it is queued"])
def test_a_failed_device_is_reported_at_its_rank_and_named_to_the_peer(spawn, flags, how):
    def rank(rank):
        tensor = late(torch.ones(4))
        kind = RuntimeError if how == "future" else dist.DistBackendError
        with raises(kind, "a bad kernel") as caught:
            with behind_a_callback() if "queued" in how else nullcontext():
                if rank and how == "before it is queued":
                    accelerator.break_device("a bad kernel")
                elif rank:
                    accelerator.delay(20 * LATE)
                    accelerator.break_device("a bad kernel", queued=True)
                work = dist.all_reduce(tensor, async_op=how != "blocking")
            (work.get_future() if how == "future" else work).wait()
        # The peer must have heard of it from the collective, and not from this rank's exit.
        flags.meet("failed", rank, range(2))
        if how != "future":
            assert isinstance(caught.error, ranklink.Unavailable) or not rank
            assert caught.error.ranks == [1] or rank

    spawn(rank)


def test_a_device_that_fails_before_the_copy_into_a_result_fails_the_wait(spawn):
    def rank(_rank):
        work = dist.all_reduce(late(strided(torch.ones(2, 2))), async_op=True)
        eventually(lambda: all(each.done() for each in work._transfers))
        accelerator.break_device("a bad kernel")
        with raises(ranklink.Unavailable, "sim:", "a bad kernel"):
            work.wait()
        with raises(RuntimeError, "a bad kernel"):
            work.get_future().wait()
        assert not work.is_success()

    spawn(rank)
