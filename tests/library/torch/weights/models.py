"""Weights whose every element shows its version."""

import torch


def state(version, elements=1000):
    """Tied, strided, empty and scalar tensors, of several dtypes."""

    def filled(*shape, dtype=torch.float32):
        count = torch.Size(shape).numel()
        return (torch.arange(count) % 97 + version).reshape(shape).to(dtype)

    embedding = filled(7, 5, dtype=torch.bfloat16)
    return {
        "embedding": embedding,
        "large": filled(elements),
        "head": embedding.detach(),
        "transposed": filled(3, 4).t(),
        "stepped": filled(8, dtype=torch.int16)[::2],
        "conjugated": (filled(2, dtype=torch.complex64) * 1j).conj(),
        "empty": filled(0, 3),
        "also empty": filled(0, 3),
        "scalar": filled(dtype=torch.int64),
        "mask": filled(3) > 2,
        "trained": filled(2).requires_grad_(),
    }


def check(received, elements=1000):
    """Returns its number."""
    expected = state(received.number, elements)
    assert list(received.state_dict) == list(expected)
    torch.testing.assert_close(received.state_dict, expected, rtol=0, atol=0)
    return received.number
