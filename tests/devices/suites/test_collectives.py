"""Collectives and graph mode, on device buffers."""

import torch

from tests.library.collectives.test_plans import *  # noqa: F403
from tests.library.collectives.test_results import *  # noqa: F403


def test_a_plan_keeps_its_tensors_from_the_allocator(launch):
    def rank(group):
        out = torch.zeros(4, device="sim")
        with group.capture() as plan:
            group.all_gather(out, torch.full((2,), group.rank + 1.0, device="sim"))
        other = torch.full((2,), -1.0, device="sim")
        plan.run()
        return out.tolist(), other.tolist()

    assert launch(rank) == [([1, 1, 2, 2], [-1, -1])] * 2
