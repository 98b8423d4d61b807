"""NumPy has no bfloat16, so these reductions are held against PyTorch's arithmetic."""

import pytest
import torch

from tests.library.torch.conftest import FORKED

REFERENCES = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "avg": lambda left, right: (left + right) / 2,
}


def every_value(rank):
    """Each bit pattern meets a random one, and its neighbour, where sums often tie in rounding."""
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    shuffled = bits[torch.randperm(len(bits), generator=torch.Generator().manual_seed(0))]
    # An odd length leaves a tail that no vector instruction covers.
    return torch.cat([shuffled, bits.roll(1)] if rank else [bits, bits])[:-3].view(torch.bfloat16)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_every_reduction_of_every_value(launch, transport):
    def rank(group):
        for op, reference in REFERENCES.items():
            expected, mine = reference(every_value(0), every_value(1)), every_value(group.rank)
            group.all_reduce(mine, op)
            torch.testing.assert_close(mine, expected, rtol=0, atol=0, equal_nan=True, msg=op)
        return True

    assert all(launch(rank, **FORKED, RANKLINK_TRANSPORT=transport))
