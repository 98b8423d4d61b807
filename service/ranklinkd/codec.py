"""Converts the core's dataclasses to and from the protobuf messages that mirror them by name."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from enum import StrEnum
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from google.protobuf.message import Message

from ranklink.errors import Error

T = TypeVar("T")
_Convert = Callable[[Any], Any]


def encode(value: object) -> dict[str, Any]:
    """The keyword arguments of the message that mirrors a dataclass."""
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


def _hints(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}


# Converters are built once for each type, and are None where a value passes unchanged.
@cache
def _encoder(hint: Any) -> _Convert | None:
    if hint is Error:
        return Error.fault_fields
    if inner := _optional(hint):
        present = _encoder(inner)
        return present and (lambda value: None if value is None else present(value))
    if get_origin(hint) is tuple:
        item = _encoder(get_args(hint)[0])
        return item and (lambda values: [item(value) for value in values])
    if not is_dataclass(hint):
        return None
    plan = [(name, _encoder(field)) for name, field in _hints(hint).items()]
    return lambda value: {
        name: convert(getattr(value, name)) if convert else getattr(value, name)
        for name, convert in plan
    }


@cache
def _decoder(hint: Any) -> _Convert | None:
    if hint is Error:
        return Error.from_fault
    if get_origin(hint) is tuple:
        item = _decoder(get_args(hint)[0])
        return (lambda values: tuple(map(item, values))) if item else tuple
    if not is_dataclass(hint):
        return hint if issubclass(hint, StrEnum) else None
    readers = [_field_reader(name, field) for name, field in _hints(hint).items()]
    build = cast(Callable[..., Any], hint)
    return lambda message: build(*[read(message) for read in readers])


def _field_reader(name: str, hint: Any) -> _Convert:
    if inner := _optional(hint):
        present = _field_reader(name, inner)
        return lambda message: present(message) if message.HasField(name) else None
    if convert := _decoder(hint):
        return lambda message: convert(getattr(message, name))
    return lambda message: getattr(message, name)
