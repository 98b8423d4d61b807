"""The NICs and faults under which the contract runs."""

import errno
from typing import NamedTuple

from tests.rdma import shim


class Profile(NamedTuple):
    nodes: str
    """The fixture that has its daemons. On `rail_nodes`, channels use rxe2 to rxe5."""
    environment: dict


# A rank table would bring 7 retries, which Soft-RoCE takes as for ever.
_TABLE = {"RANKLINK_RDMA_TIMEOUT": 18, "RANKLINK_RDMA_RETRY_COUNT": 6}

PROFILES = {
    "hns": Profile("nodes", shim.environment(shim.HNS)),
    "mlx5": Profile("nodes", shim.environment(shim.MLX5) | {"RANKLINK_RDMA_RELAXED_ORDERING": 1}),
    "infiniband": Profile("infiniband_nodes", shim.environment(shim.INFINIBAND)),
    "shallow": Profile("nodes", shim.environment(max_qp_wr=24, max_cqe=256, max_inline=0)),
    "late": Profile(
        "rail_nodes",
        shim.environment(shim.on("rxe4", late_ms=200), shim.on("rxe5", late_ms=200)) | _TABLE,
    ),
    # Each rank loses the first rail early in its traffic.
    "failing": Profile(
        "rail_nodes",
        shim.environment(
            shim.failing("ibv_post_send", errno.EIO, after=12, device="rxe2"),
            shim.failing("completion", shim.RETRY_EXCEEDED, after=12, device="rxe3"),
        )
        | _TABLE,
    ),
}
