"""Converts the core's records, which are dataclasses or named tuples, to and from protobuf.

Each field maps to the message's field of the same name, unless `schema` converts it by hand.
`encode` and `decode` work at once. `pack` and `unpack` work in steps, for records with long lists.
"""

import dataclasses
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import cache, lru_cache, partial
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from google.protobuf.message import Message

from ranklinkd.core.records.values import Endpoint, Path, RdmaOptions
from ranklinkd.core.work import ITEMS_PER_STEP, Steps, chunks
from ranklinkd.wire.schema import FIELD_CONVERSIONS, RECORD_CONVERSIONS, Conversion

T = TypeVar("T")
_Convert = Callable[[Any], Any]

# Channels and ranks repeat a few values of these types, so each value is converted and stored once.
_CACHED_TYPES = (Endpoint, Path, RdmaOptions)
_CACHE_SIZE = 1024
_NESTED_PER_STEP = 8
_SMALL_BYTES = 1024


class Field(NamedTuple):
    name: str
    kind: Any
    """The type of its value or, for a list, of each item."""
    is_list: bool
    is_optional: bool
    by_hand: Conversion | None


def encode(record: Any) -> dict[str, Any]:
    """The keyword arguments of the record's message. They may be cached, so do not change them."""
    return _encoder(record.__class__)(record)  # type: ignore[misc, no-any-return]


def decode(kind: type[T], message: Message) -> T:
    """Raises ValueError if the message holds a name that an enum lacks."""
    return _decoder(kind)(message)  # type: ignore[arg-type, misc, no-any-return]


def is_short(record: Any) -> bool:
    """Whether `encode` takes no more than a step."""
    return not (_lists(record.__class__) and _long_lists(record))


def pack(kind: type[Message], record: Any) -> Steps[list[bytes]]:
    """The record as a serialized message, in pieces."""
    if long := _long_lists(record):
        empty: dict[str, Any] = {field.name: () for field, _ in long}
        is_tuple = hasattr(record, "_replace")
        head = record._replace(**empty) if is_tuple else dataclasses.replace(record, **empty)
    else:
        head = record
    packed = [kind(**encode(head)).SerializeToString()]
    for field, size in long:
        convert = _encoder(field.kind)
        for chunk in chunks(getattr(record, field.name), size):
            items = list(map(convert, chunk)) if convert else chunk
            packed.append(kind(**{field.name: items}).SerializeToString())
            yield
    return packed


def unpack(kind: type[T], message: Any) -> Steps[T]:
    """As `decode`, in steps."""
    if not _has_list(kind):  # type: ignore[arg-type]
        return decode(kind, message)
    values: list[object] = []
    for field in fields_of(kind):  # type: ignore[arg-type]
        if field.by_hand or (field.is_optional and not message.HasField(field.name)):
            values.append(_reader(field)(message))
        elif field.is_list:
            values.append((yield from unpack_all(field.kind, getattr(message, field.name))))
        elif _has_list(field.kind):
            values.append((yield from unpack(field.kind, getattr(message, field.name))))
        else:
            values.append(_reader(field)(message))
    return kind(*values)


def unpack_all(kind: type[T], messages: Sequence[Any]) -> Steps[tuple[T, ...]]:
    values: list[T] = []
    convert, has_list = _decoder(kind), _has_list(kind)  # type: ignore[arg-type]
    for chunk in chunks(messages, _items_per_step(kind)):
        for message in chunk:
            if has_list and message.ByteSize() > _SMALL_BYTES:
                values.append((yield from unpack(kind, message)))
            else:
                values.append(convert(message) if convert else message)
        yield
    return tuple(values)


def is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


@cache
def fields_of(kind: Any) -> tuple[Field, ...]:
    """Empty for a type that is no record, or is converted by hand."""
    if kind in RECORD_CONVERSIONS or not is_record(kind):
        return ()
    fields = []
    for name, hint in get_type_hints(kind).items():
        is_list, is_optional = get_origin(hint) is tuple, get_origin(hint) is UnionType
        if is_list or is_optional:
            hint = next(arg for arg in get_args(hint) if arg is not NoneType)
        fields.append(Field(name, hint, is_list, is_optional, FIELD_CONVERSIONS.get((kind, name))))
    return tuple(fields)


@cache
def _has_list(kind: Any) -> bool:
    """Whether the record, or any record inside it, has a list field."""
    return any(f.is_list or _has_list(f.kind) for f in fields_of(kind) if not f.by_hand)


def _items_per_step(kind: Any) -> int:
    return _NESTED_PER_STEP if _has_list(kind) else ITEMS_PER_STEP


@cache
def _lists(kind: Any) -> list[tuple[Field, int]]:
    return [(f, _items_per_step(f.kind)) for f in fields_of(kind) if f.is_list and not f.by_hand]


def _long_lists(record: Any) -> list[tuple[Field, int]]:
    """The list fields that take more than a step, each with its number of items per step."""
    return [
        (f, size) for f, size in _lists(record.__class__) if len(getattr(record, f.name)) > size
    ]


def _getter(names: Sequence[str]) -> Callable[[Any], Sequence[Any]]:
    """Reads all the attributes in one call. attrgetter returns a tuple only for two or more."""
    return attrgetter(*names) if len(names) > 1 else lambda it: [getattr(it, n) for n in names]


@cache
def _encoder(kind: Any) -> _Convert | None:
    """None for a type whose values protobuf takes unchanged."""
    if kind in RECORD_CONVERSIONS:
        return RECORD_CONVERSIONS[kind].encode
    if not is_record(kind):
        return None
    fields = fields_of(kind)
    by_hand = [(f.name, f.by_hand.encode) for f in fields if f.by_hand]
    nested = [(f.name, f.is_list, e) for f in fields if not f.by_hand and (e := _encoder(f.kind))]
    names = [f.name for f in fields if not f.by_hand]
    read = _getter(names)

    def convert(record: Any) -> dict[str, Any]:
        arguments = dict(zip(names, read(record)))  # noqa: B905 (a keyword slows this hot path)
        for name, is_list, inner in nested:
            if value := arguments[name]:
                arguments[name] = list(map(inner, value)) if is_list else inner(value)
            else:
                del arguments[name]
        for name, inner in by_hand:
            arguments.update(inner(getattr(record, name)))
        return arguments

    return lru_cache(_CACHE_SIZE)(convert) if kind in _CACHED_TYPES else convert


@cache
def _decoder(kind: Any) -> _Convert | None:
    """None for a type whose values protobuf gives unchanged."""
    if kind in RECORD_CONVERSIONS:
        return RECORD_CONVERSIONS[kind].decode
    if not is_record(kind):
        return cache(kind) if issubclass(kind, StrEnum) else None
    # tuple.__new__ skips a named tuple's constructor, which is written in Python.
    build: _Convert = (
        partial(tuple.__new__, kind) if issubclass(kind, tuple) else lambda v: kind(*v)
    )
    if kind in _CACHED_TYPES:
        build = lru_cache(_CACHE_SIZE)(build)
    readers = list(map(_reader, fields_of(kind)))
    if all(isinstance(reader, attrgetter) for reader in readers):
        read_all = _getter([field.name for field in fields_of(kind)])
        return lambda message: build(read_all(message))
    return lambda message: build(tuple([read(message) for read in readers]))


@cache
def _reader(field: Field) -> _Convert:
    """Takes the message of the field's record, and returns the field's value."""
    if field.by_hand:
        return field.by_hand.decode
    name, get, convert = field.name, attrgetter(field.name), _decoder(field.kind)
    if field.is_list:
        # A slice is much faster than protobuf's iterator, which ends by raising.
        if convert:
            return lambda m: tuple(map(convert, items[:])) if (items := get(m)) else ()
        return lambda m: tuple(items[:]) if (items := get(m)) else ()
    read: _Convert = (lambda m: convert(get(m))) if convert else get
    return (lambda m: read(m) if m.HasField(name) else None) if field.is_optional else read
