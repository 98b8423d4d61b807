"""Parses and builds protobuf messages in pieces, so that a large one does not block the loop.

A message is the concatenation of its fields, so any run of whole fields is a message too.
"""

from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError, Message

from ranklink._protobuf import is_repeated
from ranklinkd.core.work import ITEMS_PER_STEP, Steps

PIECE_BYTES = 16 << 10

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10


class Span(NamedTuple):
    """The offsets of one field in a serialized message."""

    number: int
    start: int
    body: int
    """The offset after the tag and the length. For a field that has no length, its end."""
    end: int


def spans(data: memoryview) -> Iterator[Span]:
    """Yields each top-level field. Raises DecodeError."""
    end, size = 0, len(data)
    while (start := end) < size:
        tag, at = _read_varint(data, start)
        if tag & 7 == _DELIMITED:
            length, body = _read_varint(data, at)
            end = body + length
        elif tag & 7 == _VARINT:
            body = end = _read_varint(data, at)[1]
        elif tag & 7 in _FIXED_BYTES:
            body = end = at + _FIXED_BYTES[tag & 7]
        else:
            raise DecodeError("a field has an unknown wire type")
        if end > size:
            raise DecodeError("a field is cut short")
        yield Span(tag >> 3, start, body, end)


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    if at < len(data) and (value := data[at]) < 0x80:
        return value, at + 1
    value = 0
    for index, byte in enumerate(data[at : at + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError("a number is cut short")


def merge(message: Message, data: memoryview) -> Steps[None]:
    """MergeFromString in steps. It leaves out unknown fields that are large."""
    merged = 0
    if len(data) > PIECE_BYTES:
        for count, span in enumerate(spans(data), 1):
            if span.end - span.body > PIECE_BYTES:
                message.MergeFromString(bytes(data[merged : span.start]))
                yield from _merge_field(message, data, span)
                merged = span.end
            elif span.end - merged >= PIECE_BYTES or count % ITEMS_PER_STEP == 0:
                message.MergeFromString(bytes(data[merged : span.end]))
                merged = span.end
                yield
    message.MergeFromString(bytes(data[merged:]))


def _merge_field(message: Message, data: memoryview, span: Span) -> Steps[None]:
    field = message.DESCRIPTOR.fields_by_number.get(span.number)
    if field and field.message_type:
        held = getattr(message, field.name)
        inner = held.add() if is_repeated(field) else held
        inner.SetInParent()
        yield from merge(inner, data[span.body : span.end])
    elif field:
        message.MergeFromString(bytes(data[span.start : span.end]))
    yield


def enclose(number: int, pieces: list[bytes]) -> list[bytes]:
    """Wraps the pieces of a message as field `number` of another message."""
    return [_varint(number << 3 | _DELIMITED) + _varint(size(pieces)), *pieces]


def size(pieces: list[bytes]) -> int:
    return sum(map(len, pieces))


def _varint(value: int) -> bytes:
    data = bytearray()
    while value >= 0x80:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    data.append(value)
    return bytes(data)
