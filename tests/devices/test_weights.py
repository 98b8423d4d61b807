"""Weight sync from and to the simulated accelerator."""

import torch

from ranklink.weights import Receiver, Sender
from tests.devices import accelerator


def test_a_push_follows_the_trainers_stream_and_lands_on_each_tensors_device(launch):
    def main():
        values = torch.arange(12.0).reshape(3, 4)
        theirs = {"a": values.to("sim:1"), "b": values.t(), "c": values.to("sim:0")}
        ours, stream = values.to("sim:0"), torch.Stream("sim:0")
        with Sender("devices") as sender, Receiver("devices", theirs) as receiver:
            sender.wait_for_workers(1)
            torch.accelerator.set_stream(stream)
            for version in range(1, 4):
                accelerator.delay(0.02)
                ours.copy_((values + version).to("sim:0"), non_blocking=True)
                pushed = sender.push({"a": ours, "b": ours.t(), "c": values + version}, version)
                assert not pushed.failed
                for name, tensor in receiver.poll().state_dict.items():
                    assert tensor.device == theirs[name].device
                    assert torch.equal(tensor.cpu(), theirs[name].cpu() + version)
        return accelerator.counters().device_synchronizations

    assert launch(main, 1) == [0]
