"""Converts the core's records to and from the protobuf messages that mirror them by name.

A record is a dataclass or a named tuple.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from enum import StrEnum
from functools import cache, lru_cache
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from google.protobuf.message import Message

from ranklink.errors import Error
from ranklinkd.core.records.values import Endpoint, Path
from ranklinkd.core.work import ITEMS_PER_STEP, Steps, chunks

T = TypeVar("T")
_Convert = Callable[[Any], Any]

# Most channels repeat the same few of these, so each is converted once, and held once.
_REPEATED = (Endpoint, Path)
_MOST_REMEMBERED = 1024
_NESTED_PER_STEP = 8
_SMALL_BYTES = 1024


def encode(value: object) -> dict[str, Any]:
    """The keyword arguments of the message that mirrors a record. They must not be changed."""
    return _encoder(type(value))(value)  # type: ignore[arg-type, misc, no-any-return]


def decode(kind: type[T], message: Message) -> T:
    """Raises ValueError if the message holds a name that an enum lacks."""
    return _decoder(kind)(message)  # type: ignore[arg-type, misc, no-any-return]


def is_short(record: object) -> bool:
    """Whether `encode` takes no more than a step."""
    lists = _lists(type(record))  # type: ignore[arg-type]
    return not lists or all(len(getattr(record, name)) <= size for name, size in lists.items())


def pack(kind: type[Message], record: Any) -> Steps[list[bytes]]:
    """The message that mirrors a record, serialized in pieces."""
    lists = _lists(type(record))  # type: ignore[arg-type]
    long = [name for name, size in lists.items() if len(getattr(record, name)) > size]
    bare = record
    if long:
        empty: dict[str, Any] = dict.fromkeys(long, ())
        bare = record._replace(**empty) if isinstance(record, tuple) else replace(record, **empty)  # type: ignore[attr-defined]
    packed = [kind(**encode(bare)).SerializeToString()]
    for name in long:
        convert = _encoder(_fields(type(record))[name])  # type: ignore[arg-type]
        for chunk in chunks(getattr(record, name), lists[name]):
            packed.append(kind(**{name: convert(chunk) if convert else chunk}).SerializeToString())
            yield
    return packed


def unpack(kind: type[T], message: Any) -> Steps[T]:
    """As `decode`, in steps."""
    if not _grows(kind):  # type: ignore[arg-type]
        return decode(kind, message)
    values: list[object] = []
    for name, hint in _fields(kind).items():  # type: ignore[arg-type]
        given, inner = getattr(message, name), _optional(hint)
        if inner and not message.HasField(name):
            values.append(None)
        elif get_origin(hint) is tuple:
            values.append((yield from unpack_all(get_args(hint)[0], given)))
        elif _grows(inner or hint):
            values.append((yield from unpack(inner or hint, given)))
        else:
            convert = _decoder(inner or hint)
            values.append(convert(given) if convert else given)
    return kind(*values)


def unpack_all(kind: type[T], messages: Sequence[Any]) -> Steps[tuple[T, ...]]:
    values: list[T] = []
    convert, grows = _decoder(kind), _grows(kind)  # type: ignore[arg-type]
    for chunk in chunks(messages, _chunk_size(kind)):
        for message in chunk:
            if grows and _is_large(message):
                values.append((yield from unpack(kind, message)))
            else:
                values.append(convert(message) if convert else message)
        yield
    return tuple(values)


def _is_large(message: Message) -> bool:
    return message.ByteSize() > _SMALL_BYTES


def _chunk_size(kind: Any) -> int:
    return _NESTED_PER_STEP if _grows(kind) else ITEMS_PER_STEP


@cache
def _fields(kind: Any) -> dict[str, Any]:
    return _hints(kind) or {}


@cache
def _lists(kind: Any) -> dict[str, int]:
    """A record's fields that are lists, with how many items of each make a step."""
    lists = {name: hint for name, hint in _fields(kind).items() if get_origin(hint) is tuple}
    return {name: _chunk_size(get_args(hint)[0]) for name, hint in lists.items()}


@cache
def _grows(kind: Any) -> bool:
    """Whether it is a record with a list in it, at any depth."""
    hints = _fields(kind).values()
    return any(get_origin(hint) is tuple or _grows(_optional(hint) or hint) for hint in hints)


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


def _compile(expression: str, names: dict[str, Any]) -> _Convert:
    """As dataclasses does for its methods: a loop over the fields would take twice as long."""
    return cast(_Convert, eval(f"lambda it: {expression}", names))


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
    converters = {name: _encoder(field) for name, field in hints.items()}
    arguments = (
        f"{name!r}: {name}(it.{name}) if it.{name} else None" if convert else f"{name!r}: it.{name}"
        for name, convert in converters.items()
    )
    return _remembered(hint, _compile(f"{{{', '.join(arguments)}}}", converters))


@cache
def _decoder(hint: Any) -> _Convert | None:
    if hint is Error:
        return Error.from_fault
    if get_origin(hint) is tuple:
        item = _decoder(get_args(hint)[0])
        # A slice is much faster than protobuf's iterator, which ends by raising.
        return lambda values: tuple(map(item, values[:]) if item else values[:]) if values else ()
    if (hints := _hints(hint)) is None:
        return cache(hint) if issubclass(hint, StrEnum) else None
    converters = {name: _decoder(_optional(field) or field) for name, field in hints.items()}

    def argument(name: str) -> str:
        value = f"{name}(it.{name})" if converters[name] else f"it.{name}"
        return f"{value} if it.HasField({name!r}) else None" if _optional(hints[name]) else value

    arguments = ", ".join(map(argument, converters))
    return _compile(f"_build({arguments})", converters | {"_build": _remembered(hint, hint)})
