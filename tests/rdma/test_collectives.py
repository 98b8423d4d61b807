"""A reduction reads what the device has delivered, whichever way a message's size makes it come."""

import numpy as np

from tests.tools.reference import PRIME, check
from tests.tools.soft_roce import sent_by


def test_an_all_reduce_crosses_the_devices_and_matches_numpy(launch, cables):
    # Several passes and a remainder.
    count = 4 * PRIME + 1

    def rank(group):
        for small in (1, 3001, 30_011):
            check(group, "all_reduce", small, dtype=np.float32, algorithm="ring")
        before = cables[0].sent(0), sent_by("lo")
        group.barrier()
        check(group, "all_reduce", count, dtype=np.float64)
        group.barrier()
        return cables[0].sent(0) - before[0], sent_by("lo") - before[1]

    by_rdma, by_tcp = launch(rank, 3)[0]
    assert by_rdma >= 8 * count
    assert by_tcp < 100_000
