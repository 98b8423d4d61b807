"""A trainer pushes its weights to workers that keep serving. Start each by itself, in any order:

python push_weights.py train
python push_weights.py serve
"""

import sys

import torch

from ranklink.weights import Receiver, Sender

VERSIONS = 3


def train(model: torch.nn.Module) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Sender("adder") as sender:
        sender.wait_for_workers(1)
        for version in range(VERSIONS):
            for inputs in torch.randn(15, 32, 8):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
                optimizer.step()
            sender.push(model.state_dict(), version)


def serve(model: torch.nn.Module) -> None:
    request, number = torch.ones(8), -1
    with Receiver("adder", model.state_dict()) as receiver:
        while number < VERSIONS - 1:
            model(request)
            if version := receiver.poll():
                model.load_state_dict(version.state_dict, assign=True)
                number = version.number
                print(f"version {number} adds eight ones up to {model(request).item():.1f}")


roles = {"train": train, "serve": serve}
if len(sys.argv) != 2 or sys.argv[1] not in roles:
    sys.exit(__doc__)
torch.manual_seed(0)
roles[sys.argv[1]](torch.nn.Linear(8, 1))
