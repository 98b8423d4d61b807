"""A sparse result has the indices of its inputs, whatever their values."""

import pytest
import torch
import torch.distributed as dist

import ranklink
from tests.tools.inside import raises


def drawn(seed, rank, shape, sparse_dim, dtype):
    """Its values are so few that many cancel. It may be empty, or repeat an index."""
    random = torch.Generator().manual_seed(10 * seed + rank)
    count = int(torch.randint(6, (), generator=random))
    indices = torch.randint(3, (sparse_dim, count), generator=random)
    values = torch.randint(-1, 2, (count, *shape[sparse_dim:]), generator=random).to(dtype)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


def entries(tensor):
    return tensor.coalesce().indices().tolist(), tensor.coalesce().values().tolist()


@pytest.mark.parametrize(("shape", "sparse_dim"), [((4,), 1), ((4, 2), 1), ((3, 4), 2)])
def test_entries_that_are_zero_stay_as_on_gloo(spawn, shape, sparse_dim):
    def rank(rank):
        gloo = dist.new_group(backend="gloo")
        for seed in range(20):
            kind = shape, sparse_dim, (torch.float32, torch.int64)[seed % 2]
            theirs, summed, reduced, copied = (drawn(seed, rank, *kind) for _ in range(4))
            dist.all_reduce(theirs, group=gloo)
            if seed % 3:
                dist.all_reduce(summed)
            else:
                dist.all_reduce(summed, async_op=True).get_future().wait()
            dist.reduce(reduced, 1)
            dist.broadcast(copied, 2)
            assert entries(summed) == entries(theirs)
            assert entries(reduced) == entries(theirs if rank == 1 else drawn(seed, rank, *kind))
            assert entries(copied) == entries(drawn(seed, 2, *kind))

    spawn(rank, 3)


def test_a_compressed_layout_is_refused_before_anything_is_sent(start):
    def rank(_rank, init):
        init()
        with raises(ranklink.InvalidArgument, "sparse_csr", "to_sparse_coo()"):
            dist.all_reduce(torch.eye(2).to_sparse_csr())
        dist.barrier()

    start(rank).results(quiet=False)


def test_a_huge_sparse_tensor_is_never_made_dense_and_keeps_its_turn(spawn, flags):
    def rank(rank):
        if rank:
            flags.wait("started")
        shape = (1 << 40, 3)
        huge = torch.sparse_coo_tensor([[rank, 7]], torch.ones(2, 3), shape, check_invariants=True)
        works = [dist.all_reduce(huge, dist.ReduceOp.AVG, async_op=True)]
        works.append(dist.all_reduce(dense := torch.ones(1), async_op=True))
        flags.set("started")
        for work in reversed(works):
            work.wait()
        return huge.indices().tolist(), huge.values()[:, 0].tolist(), dense.item()

    assert spawn(rank) == [([[0, 1, 7]], [0.5, 0.5, 1], 2)] * 2


def test_sparse_tensors_of_different_shapes_are_a_mismatch(spawn):
    def rank(rank):
        with raises(ranklink.Mismatch, "shape", f"({rank + 2},)", ranks=[0, 1]):
            dist.all_reduce(torch.ones(rank + 2).to_sparse())

    spawn(rank)


def test_a_gradient_of_one_value(spawn):
    def rank(rank):
        table = torch.nn.Embedding(3, 1, sparse=True)
        table(torch.tensor([rank])).sum().backward()
        dist.all_reduce(table.weight.grad)
        return table.weight.grad.to_dense().flatten().tolist()

    assert spawn(rank) == [[1, 1, 0]] * 2
