"""Workers and trainers that die, freeze and return."""

import os
import signal

import pytest
import torch

import ranklink
from ranklink.weights import Receiver, Sender
from tests.library.torch.conftest import FORKED
from tests.library.torch.weights.models import check, state
from tests.tools.daemons import eventually
from tests.tools.patience import SLOWNESS


def test_workers_die_freeze_and_return_while_another_gets_every_version(apart, daemon, name):
    def serve():
        with Receiver(name, state(0)) as receiver:
            return check(receiver.receive(timeout=60))

    with (
        Sender(name, run_dir=daemon.run_dir, patience=SLOWNESS) as sender,
        Receiver(name, state(0), run_dir=daemon.run_dir) as steady,
    ):
        killed, frozen = apart(serve), apart(serve)
        sender.wait_for_workers(3)
        killed.ranks[0].kill()
        eventually(lambda: len(sender.workers) == 2)
        process = frozen.ranks[0].process
        os.kill(process.pid, signal.SIGSTOP)
        reached, failed = sender.push(state(1), 1)
        assert check(steady.poll()) == 1
        ((worker, error),) = failed.items()
        assert worker.endswith(f"pid {process.pid}")
        assert (error.cause, sender.workers) == ("frozen", reached)

        os.kill(process.pid, signal.SIGCONT)
        replacement = apart(serve)
        sender.wait_for_workers(3)
        assert not sender.push(state(2), 2).failed
        assert frozen.results() + replacement.results() == [2, 2]
        assert check(steady.poll()) == 2


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_trainer_that_dies_half_way_leaves_the_last_version_and_is_found_again(
    apart, daemon, name, flags, transport
):
    def train():
        class Fatal(torch.Tensor):
            def contiguous(self):
                os.kill(os.getpid(), signal.SIGKILL)

        with Sender(name, transport=transport) as sender:
            sender.wait_for_workers(1)
            sender.push(state(7), 7)
            flags.wait("taken")
            sender.push(state(8), 8)
            weights = state(9)
            sender.push(weights | {"scalar": weights["scalar"].as_subclass(Fatal)}, 9)

    with Receiver(name, state(0), run_dir=daemon.run_dir) as receiver:
        trainer = apart(train)
        last = receiver.receive(timeout=60)
        flags.set("taken")
        assert trainer.results() == ["killed"]
        with pytest.raises(ranklink.Timeout):
            receiver.receive(timeout=0.05)
        # It has gone back to an older checkpoint.
        with Sender(name, run_dir=daemon.run_dir) as sender:
            sender.wait_for_workers(1)
            sender.push(state(3), 3)
        assert check(last) == 7
        assert check(receiver.receive(timeout=0)) == 3


def test_a_push_follows_a_restart_of_the_daemon(make_daemon, name):
    daemon = make_daemon().start()
    with Sender(name, run_dir=daemon.run_dir) as sender:
        daemon.stop(signal.SIGKILL)
        daemon.start()
        with Receiver(name, state(0), run_dir=daemon.run_dir) as receiver:
            sender.wait_for_workers(1)
            sender.push(state(1), 1)
            assert check(receiver.poll()) == 1


def test_a_program_that_never_closes_exits_quietly(launch, name):
    def main():
        sender, receiver = Sender(name), Receiver(name, state(0))
        sender.wait_for_workers(1)
        sender.push(state(1), 1)
        return check(receiver.poll())

    assert launch(main, 1, **FORKED) == [1]
