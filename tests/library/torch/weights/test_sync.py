"""Pushes that go well, and those that are refused."""

import os
import threading

import psutil
import pytest
import torch

import ranklink
from ranklink.weights import Receiver, Sender
from tests.library.torch.weights.models import check, state
from tests.tools.daemons import eventually


@pytest.fixture
def sender(name, daemon):
    with Sender(name, run_dir=daemon.run_dir) as sender:
        yield sender


@pytest.fixture
def receiver(name, daemon, sender):
    with Receiver(name, state(0), run_dir=daemon.run_dir) as receiver:
        sender.wait_for_workers(1)
        yield receiver


def test_a_version_stays_as_it_is_until_the_newest_is_taken(sender, receiver):
    assert receiver.poll() is None
    assert sender.push(state(1), 1) == (sender.workers, {})
    first = receiver.poll()
    for version in (2, 3, 4):
        sender.push(state(version), version)
    assert check(first) == 1
    assert first.state_dict["head"].data_ptr() == first.state_dict["embedding"].data_ptr()
    newest = receiver.receive()
    with pytest.raises(ranklink.Timeout, match="the trainer is connected"):
        receiver.receive(timeout=0)
    receiver.close()
    assert check(newest) == 4


def test_a_reader_keeps_up_with_a_trainer_that_never_pauses(sender, receiver):
    trainer = threading.Thread(target=lambda: [sender.push(state(n), n) for n in range(40)])
    trainer.start()
    seen = [-1]
    while seen[-1] < 39:
        seen.append(check(receiver.receive()))
    trainer.join()
    assert seen == sorted(set(seen))


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        (
            {"large": torch.zeros(1000).bfloat16()},
            "torch.bfloat16 at the trainer and torch.float32",
        ),
        ({"transposed": torch.zeros(3, 4)}, r"shape \[3, 4\] at the trainer and \[4, 3\]"),
        ({"mask": None, "new": torch.ones(1)}, "'mask' is only at the worker; 'new' is only at"),
        ({"head": torch.zeros(7, 5).bfloat16()}, "'embedding' and 'head' are tied at the worker"),
        ({f"{n}": torch.ones(1) for n in range(9)}, "and 4 more$"),
    ],
    ids=["dtype", "shape", "names", "ties", "many"],
)
def test_weights_that_do_not_fit_are_named_at_both_ends(sender, receiver, changes, phrase):
    sender.push(state(1), 1)
    wrong = {key: value for key, value in (state(2) | changes).items() if value is not None}
    reached, failed = sender.push(wrong, 2)
    assert check(receiver.poll()) == 1
    with pytest.raises(ranklink.Mismatch, match=phrase) as raised:
        receiver.poll()
    assert (reached, list(map(str, failed.values()))) == ([], [str(raised.value)])
    sender.push({key: value.clone() for key, value in state(3).items()}, 3)
    assert check(receiver.poll()) == 3


def test_bad_arguments(sender, name):
    sender.push(state(5), 5)
    for call, phrase in [
        (lambda: sender.push(state(5), 5), "version is 5; expected an integer from 6"),
        (lambda: sender.push(torch.nn.Linear(1, 1), 6), r"model.state_dict\(\)"),
        (lambda: sender.push({"a": 1}, 6), r"state_dict\['a'\] is <class 'int'>"),
        (lambda: sender.push({"a": torch.ones(1, device="meta")}, 6), "meta device"),
        (lambda: sender.push({"a": torch.ones(1).to_sparse()}, 6), "dense"),
        (lambda: Sender(name, rank=2, size=2), "rank is 2"),
        (lambda: Sender(name, patience=0), "patience is 0"),
        (lambda: Sender(name, transport="pigeon"), "pigeon"),
        (lambda: Receiver("", state(0)), "name is ''"),
        (lambda: Receiver(name, {}), "state_dict is {}"),
    ]:
        with pytest.raises(ranklink.InvalidArgument, match=phrase):
            call()
    with pytest.raises(ranklink.Timeout, match="0 of 1 workers"):
        sender.wait_for_workers(1, timeout=0)
    sender.close()
    with pytest.raises(ranklink.StaleHandle, match="closed"):
        sender.push(state(6), 6)


def test_a_model_on_the_meta_device_takes_the_tensors_as_they_are(sender, name, daemon):
    def make():
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        model[2].weight = model[0].weight
        return model

    trained = make()
    with torch.device("meta"):
        model = make()
    with Receiver(name, model.state_dict(), run_dir=daemon.run_dir) as receiver:
        sender.wait_for_workers(1)
        sender.push(trained.state_dict(), 0)
        model.load_state_dict(receiver.receive().state_dict, assign=True)
    assert torch.equal(model(torch.ones(4)), trained(torch.ones(4)))
    assert model[2].weight.data_ptr() == model[0].weight.data_ptr()


def test_workers_that_come_at_once_and_go_leave_nothing_behind(sender, name, daemon):
    def held():
        return psutil.Process().num_fds(), threading.active_count()

    def come_and_go(version):
        receivers = [Receiver(name, state(0), run_dir=daemon.run_dir) for _ in range(3)]
        sender.wait_for_workers(3)
        sender.push(state(version), version)
        for receiver in receivers:
            with receiver:
                assert check(receiver.poll()) == version
        eventually(lambda: not sender.workers)

    come_and_go(0)
    before = held()
    come_and_go(1)
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))


def test_the_launchers_variables_do_not_keep_two_nodes_apart(apart, nodes, name):
    root = nodes[0].address

    def train():
        with Sender(name, root=root) as sender:
            sender.wait_for_workers(1)
            return sender.push(state(1), 1).reached

    def serve():
        with Receiver(name, state(0), root=root) as receiver:
            return check(receiver.receive(timeout=60)), os.getpid()

    trainer = apart(train, on=nodes[:1], RANKLINK_SECRET="a", RANKLINK_REPLACE=1)
    worker = apart(serve, on=nodes[1:], RANKLINK_SECRET="b", RANK_TABLE_FILE="/absent", RANK=7)
    ((version, pid),) = worker.results()
    assert (version, trainer.results()) == (1, [[f"node node1, pid {pid}"]])
