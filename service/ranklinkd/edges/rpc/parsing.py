"""Checks a request's bytes against the limits, and only then parses them."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple, cast

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from ranklink._protobuf import is_repeated
from ranklink.errors import InvalidArgument
from ranklinkd.core import limits
from ranklinkd.core.limits import Limits
from ranklinkd.core.work import ITEMS_PER_STEP, Steps
from ranklinkd.edges.rpc.calls import Call
from ranklinkd.wire import pieces

# These fields can be as large as the request, so they are not copied out of it.
_FILES = ("rank_table", "topology")
_BATCHES = (
    "CreateChannelsRequest.channels",
    "DestroyChannelsRequest.channel_ids",
    "UpdateMemoryRequest.updates",
)
_REGIONS = limits.REGIONS_PER_END, "regions at one end of a channel"
_MAX_ITEMS = {
    "ChannelSpec.memory": _REGIONS,
    "MemoryUpdate.add": _REGIONS,
    "Channel.local_regions": _REGIONS,
    "Channel.remote_regions": _REGIONS,
    "Roster.members": (limits.WORLD_SIZE, "ranks in a job"),
    "Roster.sites": (limits.WORLD_SIZE, "nodes in a job"),
    "RestoreRequest.departures": (limits.WORLD_SIZE, "ranks in a job"),
}
# Any text over TEXT_BYTES is refused here. For these fields, the error gives their own limit.
_MAX_BYTES = {
    "JoinRequest.job": limits.JOB_NAME_BYTES,
    "Roster.job": limits.JOB_NAME_BYTES,
    "ChannelSpec.tag": limits.TAG_BYTES,
    "Channel.tag": limits.TAG_BYTES,
    "Region.name": limits.REGION_NAME_BYTES,
    "Region.opaque": limits.OPAQUE_BYTES,
    "RestoreRequest.roster": limits.ROSTER_BYTES,
}
_TINY_BYTES = 64
# Enough to name each rank of the largest job.
_NUMBERS_BYTES = 4 * limits.WORLD_SIZE


class _Rule(NamedTuple):
    name: str
    is_item: bool
    """Whether the field is repeated, and each of its items takes memory of its own."""
    max_bytes: float
    inner: Descriptor | None
    has_lists: bool


class RequestParser:
    """One request. Raises DecodeError, and an Error for a request that is past a limit."""

    def __init__(self, call: Call, current: Limits) -> None:
        self._call = call
        self._limits = current
        self._fields = 0
        self._items = 0

    def parse(self, message: Message, data: memoryview) -> Steps[None]:
        # This also covers the core's copy of the text, which is made after `data` is freed.
        self._call.hold(len(data))
        kind, start = cast(Descriptor, message.DESCRIPTOR), 0
        yield from self._check(kind, data)
        self._hold_items()
        if files := {field.number: field.name for field in kind.fields if field.name in _FILES}:
            for span in pieces.spans(data):
                if span.number in files:
                    yield from self._merge(message, data[start : span.start])
                    self._call.files[files[span.number]] = data[span.body : span.end]
                    start = span.end
                yield
        yield from self._merge(message, data[start:])

    def _merge(self, message: Message, data: memoryview) -> Steps[None]:
        self._call.hold(len(data))
        yield from pieces.merge(message, data)

    def _hold_items(self) -> None:
        self._call.hold(self._items * limits.ITEM_BYTES)
        self._items = 0

    def _check(self, kind: Descriptor, data: memoryview) -> Steps[None]:
        rules = _rules(kind)
        counts: defaultdict[str, int] = defaultdict(int)
        sizes: defaultdict[str, int] = defaultdict(int)
        for number, _, body, end in pieces.spans(data):
            self._fields += 1
            if self._fields % ITEMS_PER_STEP == 0:
                self._hold_items()
                yield
            if (rule := rules.get(number)) is None:
                # Protobuf keeps an unknown field.
                self._items += 1
                continue
            size = end - body
            if rule.is_item:
                self._items += 1
                counts[rule.name] += 1
                self._check_count(rule.name, counts[rule.name])
            else:
                # A message, or a packed list of numbers, may come in several parts.
                size = sizes[rule.name] = sizes[rule.name] + size
            if size > rule.max_bytes:
                expected = f"at most {_MAX_BYTES.get(rule.name, rule.max_bytes)} bytes"
                raise InvalidArgument.of(
                    self._call.name, f"the size of {rule.name}", size, expected
                )
            if size <= _TINY_BYTES and rule.name in _BATCHES:
                # Most items of a batch are tiny, and an estimate is much cheaper than a count.
                self._items += size // 4
            elif rule.inner and (rule.has_lists or size > limits.TEXT_BYTES):
                yield from self._check(rule.inner, data[body:end])

    def _check_count(self, name: str, count: int) -> None:
        if name in _BATCHES:
            limit, why = self._limits.max_batch, ", which is the daemon's max_batch"
            name = "the batch's size"
        elif name in _MAX_ITEMS:
            limit, why = _MAX_ITEMS[name][0], f" {_MAX_ITEMS[name][1]}"
            name = f"the length of {name}"
        else:
            return
        if count > limit:
            message = f"{name} is {count} or more; expected at most {limit}{why}"
            raise InvalidArgument(f"{self._call.name}: {message}")


@cache
def _rules(kind: Descriptor) -> dict[int, _Rule]:
    return {field.number: _rule(f"{kind.name}.{field.name}", field) for field in kind.fields}


def _rule(name: str, field: FieldDescriptor) -> _Rule:
    if (inner := field.message_type) or field.name in _FILES:
        has_lists = bool(inner and any(is_repeated(f) or f.message_type for f in inner.fields))
        return _Rule(name, is_repeated(field), _MAX_BYTES.get(name, float("inf")), inner, has_lists)
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        return _Rule(name, is_repeated(field), limits.TEXT_BYTES, None, False)
    return _Rule(name, False, _NUMBERS_BYTES, None, False)
