"""Channels between the ranks of a distributed training job. Start with `init`."""

from ranklink import aio
from ranklink._channels.end import RemoteRegion
from ranklink.channel import Channel
from ranklink.endpoint import Endpoint
from ranklink.errors import (
    Cause,
    Error,
    InvalidArgument,
    Mismatch,
    PeerLost,
    PermissionDenied,
    StaleHandle,
    Timeout,
    Unavailable,
)
from ranklink.group import Group, get_group, init
from ranklink.pair import EndpointPair
from ranklink.plan import Plan
from ranklink.region import Region
from ranklink.spec import ChannelSpec
from ranklink.work import Work

__all__ = [
    "Cause",
    "Channel",
    "ChannelSpec",
    "Endpoint",
    "EndpointPair",
    "Error",
    "Group",
    "InvalidArgument",
    "Mismatch",
    "PeerLost",
    "PermissionDenied",
    "Plan",
    "Region",
    "RemoteRegion",
    "StaleHandle",
    "Timeout",
    "Unavailable",
    "Work",
    "aio",
    "get_group",
    "init",
]
