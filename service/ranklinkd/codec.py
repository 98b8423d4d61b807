"""Converts the core's records to and from the protobuf messages that mirror them by name.

A record is a dataclass or a named tuple.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from enum import StrEnum
from functools import cache, lru_cache
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from google.protobuf.message import Message

from ranklink.errors import Error
from ranklinkd.core.values import Endpoint, Path

T = TypeVar("T")
_Convert = Callable[[Any], Any]

# Most channels repeat the same few of these, so each is converted once, and held once.
_REPEATED = (Endpoint, Path)
_MOST_REMEMBERED = 1024


def encode(value: object) -> dict[str, Any]:
    """The keyword arguments of the message that mirrors a record. They must not be changed."""
    encoder = cast(_Convert, _encoder(type(value)))  # type: ignore[arg-type]
    return cast(dict[str, Any], encoder(value))


def decode(kind: type[T], message: Message) -> T:
    """Raises ValueError if the message holds a name that an enum lacks."""
    decoder = cast(_Convert, _decoder(kind))  # type: ignore[arg-type]
    return cast(T, decoder(message))


def _optional(hint: Any) -> Any:
    """X for `X | None`, and None for any other hint."""
    if get_origin(hint) is UnionType:
        return next(arg for arg in get_args(hint) if arg is not NoneType)
    return None


def _hints(kind: Any) -> dict[str, Any] | None:
    """By field, or None if it is no record."""
    if is_dataclass(kind):
        hints = get_type_hints(kind)
        return {field.name: hints[field.name] for field in fields(kind)}
    return get_type_hints(kind) if hasattr(kind, "_fields") else None


def _getter(names: Sequence[str]) -> Callable[[object], Sequence[Any]]:
    if len(names) > 1:
        return attrgetter(*names)
    return lambda value: [getattr(value, name) for name in names]


def _remembered(kind: type, convert: Callable[..., Any]) -> Callable[..., Any]:
    return lru_cache(_MOST_REMEMBERED)(convert) if kind in _REPEATED else convert


# Converters are built once for each type, and are None where a value passes unchanged.
@cache
def _encoder(hint: Any) -> _Convert | None:
    if hint is Error:
        return Error.fault_fields
    if inner := _optional(hint):
        return _encoder(inner)
    if get_origin(hint) is tuple:
        item = _encoder(get_args(hint)[0])
        return item and (lambda values: list(map(item, values)))
    if (hints := _hints(hint)) is None:
        return None
    names = tuple(hints)
    get = _getter(names) if is_dataclass(hint) else iter
    converted = [(name, convert) for name in names if (convert := _encoder(hints[name]))]

    def encode_record(value: Any) -> dict[str, Any]:
        arguments = dict(zip(names, get(value), strict=True))
        for name, convert in converted:
            if part := arguments[name]:
                arguments[name] = convert(part)
        return arguments

    return _remembered(hint, encode_record)


@cache
def _decoder(hint: Any) -> _Convert | None:
    if hint is Error:
        return Error.from_fault
    if get_origin(hint) is tuple:
        item = _decoder(get_args(hint)[0])
        # A slice is much faster than protobuf's iterator, which ends by raising.
        return (lambda values: tuple(map(item, values[:]))) if item else tuple
    if (hints := _hints(hint)) is None:
        return cache(hint) if issubclass(hint, StrEnum) else None
    get, build = _getter(tuple(hints)), _remembered(hint, hint)
    converted = [
        (index, name if inner else "", convert)
        for index, (name, field) in enumerate(hints.items())
        for inner in [_optional(field)]
        if (convert := _decoder(inner or field)) or inner
    ]

    def decode_record(message: Any) -> Any:
        values = list(get(message))
        for index, optional, convert in converted:
            if optional and not message.HasField(optional):
                values[index] = None
            elif convert:
                values[index] = convert(values[index])
        return build(*values)

    return decode_record
