"""Weights travel in jobs of their own, which must not be less protected than the trainer's."""

import pytest

import ranklink
from ranklink.weights import Receiver, Sender
from tests.library.torch.weights.models import check, state


def is_pushed_encrypted(name, daemon, *, sender=None, receiver=None):
    options = {"run_dir": daemon.run_dir, "transport": "tcp"}
    with (
        Sender(name, **options, **sender or {}) as sending,
        Receiver(name, state(0), **options, **receiver or {}) as receiving,
    ):
        sending.wait_for_workers(1)
        sending.push(state(1), 1)
        assert check(receiving.poll()) == 1
        return sending._workers[0].connection.channels[0].encrypted


@pytest.mark.parametrize("end", ["sender", "receiver"])
def test_either_end_can_ask(name, daemon, end):
    assert is_pushed_encrypted(name, daemon, **{end: {"encrypt": True}})


@pytest.mark.parametrize("encrypt", [False, True])
def test_the_process_s_job_asks(name, daemon, encrypt):
    with ranklink.init(job=name, run_dir=daemon.run_dir, encrypt=encrypt):
        assert is_pushed_encrypted(name, daemon) == encrypt


def test_the_variable_asks(name, daemon, monkeypatch):
    monkeypatch.setenv("RANKLINK_ENCRYPT", "1")
    off = {"encrypt": False}
    assert is_pushed_encrypted(name, daemon, sender=off, receiver=off)
