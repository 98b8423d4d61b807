from dataclasses import replace

import pytest

from ranklinkd.core.network import nic_events
from ranklinkd.core.records.values import Inventory, Nic

UP = Nic("mlx5_0", 1, "active", "infiniband", 4096, 200_000)
DOWN, ARMED = replace(UP, state="down"), replace(UP, state="armed")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([UP], [UP], []),
        ([UP], [ARMED], [("nic_down", "link_down")]),
        ([DOWN], [ARMED], [("nic_changed", "")]),
        ([ARMED], [UP], [("nic_up", "")]),
        ([DOWN], [], [("nic_removed", "")]),
        ([UP], [replace(UP, port=2)], [("nic_removed", "link_down"), ("nic_added", "")]),
    ],
)
def test_only_the_loss_of_an_active_port_has_a_cause(before, after, expected):
    found = nic_events.between(Inventory(tuple(before)), Inventory(tuple(after)))
    assert [(each.kind, each.cause) for each in found] == expected
