"""Trainers of several ranks."""

import logging

import pytest
import torch

import ranklink
from ranklink.weights import Receiver, Sender
from tests.library.torch.weights.models import check, state


def make_model():
    """No size divides by four, and the last layer leaves some ranks nothing."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(*each) for each in [(6, 6)] * 3 + [(6, 1)]))
    model[2].weight = model[0].weight
    model.register_buffer("steps", torch.tensor(3))
    return model


def test_fsdp2_and_other_placements(start, daemon, name, flags):
    cube = torch.arange(5 * 7 * 3).reshape(5, 7, 3)

    def train(rank, init):
        from torch.distributed import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        # It warns that `full_tensor` could be quicker.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
        init()
        line, grid = (
            init_device_mesh("cpu", (4,)),
            init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
        )
        wholes = []
        with Sender(name, rank=rank, size=4) as sender:
            sender.wait_for_workers(1)
            for version, (mesh, placements) in enumerate(
                [
                    (line, [Shard(1), Shard(2)]),
                    (grid, [Replicate(), Shard(2)]),
                    (grid["dp"], [Shard(0), Shard(0)]),
                ]
            ):
                model = make_model()
                if version == 2:
                    parallelize_module(model[1], grid["tp"], ColwiseParallel())
                    for each in (0, 2, 3):
                        for key, value in list(model[each].named_parameters()):
                            copied = distribute_tensor(value, grid["tp"], [Replicate()])
                            setattr(model[each], key, torch.nn.Parameter(copied))
                fully_shard(model, mesh=mesh)
                if version == 0:
                    model(torch.ones(2, 6)).sum().backward()
                    torch.optim.SGD(model.parameters(), lr=0.1).step()
                weights = model.state_dict() | {"cube": distribute_tensor(cube, grid, placements)}
                assert not sender.push(weights, version).failed
                wholes.append(
                    {
                        key: (value.full_tensor() if isinstance(value, DTensor) else value).tolist()
                        for key, value in weights.items()
                    }
                )
                flags.wait(f"taken{version}")
            with pytest.raises(ranklink.InvalidArgument, match="redistribute"):
                sender.push({"a": DTensor.from_local(torch.ones(1), line, [Partial()])}, 9)
        with (
            Sender("alone") as alone,
            pytest.raises(ranklink.InvalidArgument, match="over 4 ranks"),
        ):
            alone.push(weights, 0)
        return wholes

    received = []
    with Receiver(name, make_model().state_dict() | {"cube": cube}, run_dir=daemon.run_dir) as ours:
        job = start(train, 4)
        try:
            for version in range(3):
                weights = ours.receive(timeout=30).state_dict
                received.append({key: value.tolist() for key, value in weights.items()})
                flags.set(f"taken{version}")
        finally:
            results = job.results()
    assert results == [received] * 4
    assert received[0] != received[1]


def test_a_version_waits_for_every_sender_and_never_mixes_with_another(daemon, name):
    options = {"run_dir": daemon.run_dir}
    with (
        Sender(name, rank=0, size=2, **options) as first,
        Sender(name, rank=1, size=2, **options) as second,
        Receiver(name, state(0), **options) as receiver,
    ):
        for sender in (first, second):
            sender.wait_for_workers(1)
        for sender, version in [(first, 1), (first, 2), (second, 1)]:
            sender.push(state(version), version)
            assert receiver.poll() is None
        second.push(state(2), 2)
        assert check(receiver.poll()) == 2
