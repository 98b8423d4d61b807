"""Converts between the core's records and the packets of the attach socket."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, assert_never

from ranklink.v1 import types_pb2
from ranklink.v1.attach_pb2 import ToRank
from ranklinkd.core.limits import ITEM_BYTES, NOTE_CHARACTERS, OPAQUE_BYTES, REGION_NAME_BYTES
from ranklinkd.core.records import effects
from ranklinkd.core.records.values import Queues, Region
from ranklinkd.core.routing.rdma_ports import MOST_PATHS
from ranklinkd.core.work import chunks
from ranklinkd.wire import codec

# So many of the largest regions still fit in a packet.
_REGIONS_PER_PACKET = 100
_NOTICE_BYTES = 4 * ITEM_BYTES
_REGION_BYTES = ITEM_BYTES + REGION_NAME_BYTES + OPAQUE_BYTES
_GID_BYTES = 16
_MOST_QUEUE_PAIRS = 32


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


def queues(given: Sequence[types_pb2.Queues]) -> tuple[Queues, ...]:
    """What a peer's rank could not take becomes a refusal."""
    return tuple(map(_queues, given[:MOST_PATHS]))


def _queues(given: types_pb2.Queues) -> Queues:
    if given.refusal:
        return Queues(refusal=given.refusal[:NOTE_CHARACTERS])
    is_sound = (
        len(given.gid) == _GID_BYTES
        and 0 < len(given.numbers) <= _MOST_QUEUE_PAIRS
        and max(given.lid, given.mtu, given.reads) < 1 << 16
    )
    return codec.decode(Queues, given) if is_sound else Queues(refusal="its answer is malformed")
