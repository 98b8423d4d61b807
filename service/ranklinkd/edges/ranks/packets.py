"""Converts between the core's records and the packets of the attach socket."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from ranklink.v1 import attach_pb2, types_pb2
from ranklink.v1.attach_pb2 import ToRank
from ranklinkd.core.limits import ITEM_BYTES, NOTE_CHARACTERS, OPAQUE_BYTES, REGION_NAME_BYTES
from ranklinkd.core.records import effects
from ranklinkd.core.records.values import PathData, Region
from ranklinkd.core.routing.rdma_ports import MAX_PATHS
from ranklinkd.core.transports.registry import DRIVERS
from ranklinkd.core.work import chunks
from ranklinkd.wire import codec, schema

# This many regions of the largest size still fit in a packet.
_REGIONS_PER_PACKET = 100
_NOTICE_BYTES = 4 * ITEM_BYTES
_REGION_BYTES = ITEM_BYTES + REGION_NAME_BYTES + OPAQUE_BYTES
_GID_BYTES = 16
_MAX_QUEUE_PAIRS = 32


def cost(notice: effects.Notice) -> int:
    """An estimate of the memory that a notice takes until it has been sent."""
    match notice:
        case effects.ChannelReady(channel):
            regions = len(channel.remote_regions)
        case effects.MemoryChanged():
            regions = len(notice.remove) + len(notice.add)
        case _:
            regions = 0
    return _NOTICE_BYTES + regions * _REGION_BYTES


def of(notice: effects.Notice) -> Iterator[bytes]:
    """The notice's packets. Those that list regions are serialized lazily."""
    match notice:
        case effects.ChannelReady(channel):
            if channel.local_regions or channel.remote_regions:
                bare = channel._replace(local_regions=(), remote_regions=())
                notice = replace(notice, channel=bare)
            memory = _memory_packets(channel.id, (), channel.remote_regions)
            return chain([_packet(notice)], memory)
        case effects.MemoryChanged():
            return _memory_packets(notice.channel_id, notice.remove, notice.add)
    return iter([_packet(notice)])


def _packet(notice: effects.Notice) -> bytes:
    fields: dict[str, Any] = {schema.NOTICE_FIELDS[type(notice)]: codec.encode(notice)}
    return ToRank(**fields).SerializeToString()


def _memory_packets(
    channel_id: str, remove: Sequence[str], add: Sequence[Region]
) -> Iterator[bytes]:
    for names in chunks(remove, _REGIONS_PER_PACKET):
        yield _packet(effects.MemoryChanged(channel_id, tuple(names), ()))
    for regions in chunks(add, _REGIONS_PER_PACKET):
        yield _packet(effects.MemoryChanged(channel_id, (), tuple(regions)))


def transports(attach: attach_pb2.Attach) -> tuple[str, ...]:
    """The transports that both the rank and this daemon have a driver for."""
    claimed = schema.decode_transports(attach)
    return tuple(name for name in DRIVERS if name in claimed)


def path_data(given: Sequence[types_pb2.Queues]) -> tuple[PathData, ...]:
    """An answer that the peer could not use becomes a refusal."""
    return tuple(map(_path_data, given[:MAX_PATHS]))


def _path_data(given: types_pb2.Queues) -> PathData:
    if given.refusal:
        return PathData(refusal=given.refusal[:NOTE_CHARACTERS])
    if 0 < len(given.opaque) <= OPAQUE_BYTES:
        return schema.decode_path_data(types_pb2.Queues(opaque=given.opaque))
    is_sound = (
        not given.opaque
        and len(given.gid) == _GID_BYTES
        and 0 < len(given.numbers) <= _MAX_QUEUE_PAIRS
        and max(given.lid, given.mtu, given.reads) < 1 << 16
    )
    return (
        schema.decode_path_data(given) if is_sound else PathData(refusal="its answer is malformed")
    )
