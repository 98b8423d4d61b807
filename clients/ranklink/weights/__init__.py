"""Sends a trainer's `state_dict` to inference workers in other jobs. It needs PyTorch.

Each worker forms a small job of its own with the trainer's ranks, so it can fail alone.
"""

from ranklink.weights._receiver import Receiver, Version
from ranklink.weights._sender import Pushed, Sender

__all__ = ["Pushed", "Receiver", "Sender", "Version"]
