"""What to ask for in a channel."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from ranklink.endpoint import Endpoint
from ranklink.region import BaseRegion


@dataclass(frozen=True)
class ChannelSpec:
    """The arguments of `Group.create_channel`, for a batch."""

    peer: int
    tag: str
    _: KW_ONLY
    reuse_index: int = 0
    engine: str = "cpu"
    memory: Iterable[BaseRegion] = ()
    transport: str | None = None
    local: Endpoint | str | None = None
    remote: Endpoint | str | None = None
