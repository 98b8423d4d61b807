"""The core's notices as packets of the attach socket."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, assert_never

from ranklink.v1.attach_pb2 import ToRank
from ranklinkd.core.limits import ITEM_BYTES, OPAQUE_BYTES, REGION_NAME_BYTES
from ranklinkd.core.records import effects
from ranklinkd.core.records.values import Region
from ranklinkd.core.work import chunks
from ranklinkd.wire import codec

# So many of the largest regions still fit in a packet.
_REGIONS_PER_PACKET = 100
_NOTICE_BYTES = 4 * ITEM_BYTES
_REGION_BYTES = ITEM_BYTES + REGION_NAME_BYTES + OPAQUE_BYTES


def cost(notice: effects.Notice) -> int:
    """About the most memory that it takes while it waits."""
    match notice:
        case effects.ChannelReady(channel):
            regions = len(channel.remote_regions)
        case effects.MemoryChanged():
            regions = len(notice.remove) + len(notice.add)
        case _:
            regions = 0
    return _NOTICE_BYTES + regions * _REGION_BYTES


def of(notice: effects.Notice) -> Iterator[bytes]:
    """Those with regions are made only when they are asked for."""
    match notice:
        case effects.ChannelReady(channel):
            if channel.local_regions or channel.remote_regions:
                bare = channel._replace(local_regions=(), remote_regions=())
                notice = replace(notice, channel=bare)
            memory = _memory_packets(channel.id, (), channel.remote_regions)
            return chain([_packet("channel_ready", notice)], memory)
        case effects.MemoryChanged():
            return _memory_packets(notice.channel_id, notice.remove, notice.add)
        case effects.ChannelClosed():
            kind = "channel_closed"
        case effects.MakeQueues():
            kind = "make_queues"
        case effects.FreeQueues():
            kind = "free_queues"
        case effects.RankGone():
            kind = "rank_gone"
        case _:
            assert_never(notice)
    return iter([_packet(kind, notice)])


def _packet(kind: str, notice: effects.Notice) -> bytes:
    fields: dict[str, Any] = {kind: codec.encode(notice)}
    return ToRank(**fields).SerializeToString()


def _memory_packets(
    channel_id: str, remove: Sequence[str], add: Sequence[Region]
) -> Iterator[bytes]:
    for names in chunks(remove, _REGIONS_PER_PACKET):
        yield _packet("memory_changed", effects.MemoryChanged(channel_id, tuple(names), ()))
    for regions in chunks(add, _REGIONS_PER_PACKET):
        yield _packet("memory_changed", effects.MemoryChanged(channel_id, (), tuple(regions)))
