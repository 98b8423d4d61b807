"""How this rank's queue pairs are set up."""

from typing import NamedTuple

from ranklink._base import checks
from ranklink._base.environment import first_set


class RdmaSettings(NamedTuple):
    queue_pairs: int
    traffic_class: int
    service_level: int
    timeout: int
    """A packet is sent again after 4.096 us times two to this power."""
    retry_count: int


def resolve() -> RdmaSettings:
    return RdmaSettings(
        queue_pairs=_setting("QUEUE_PAIRS", "QPS_PER_CONNECTION", 1, 32, default=1),
        traffic_class=_setting("TRAFFIC_CLASS", "TC", 0, 255, default=0),
        service_level=_setting("SERVICE_LEVEL", "SL", 0, 15, default=0),
        # To a NIC, 0 means that it never gives up.
        timeout=_setting("TIMEOUT", "TIMEOUT", 1, 31, default=18),
        # Soft-RoCE takes 7 as for ever.
        retry_count=_setting("RETRY_COUNT", "RETRY_CNT", 0, 7, default=6),
    )


def _setting(ours: str, hccl: str, lowest: int, highest: int, *, default: int) -> int:
    named = first_set(f"RANKLINK_RDMA_{ours}", f"HCCL_RDMA_{hccl}", parse=int)
    return checks.integer("init", *named, lowest, highest) if named else default
