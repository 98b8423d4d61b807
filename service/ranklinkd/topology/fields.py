"""The value types that rank table formats are made of, and errors that give their JSON path.

Validators raise ValueError with what they expected; `Record.read` adds the path and the value.
"""

import re
import reprlib
from collections.abc import Callable
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from ranklink.errors import InvalidArgument
from ranklinkd.addresses import canonical_ip

_LARGEST_INTEGER = 2**32 - 1
_LONGEST_ID = 64
_DECIMAL = re.compile(r"[0-9]{1,20}")


class _Brief(reprlib.Repr):
    """A repr of bounded size and cost, since a value can be as large as the table."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 1
        self.maxstring = 120

    def repr_int(self, x: int, level: int) -> str:
        # A hex literal can exceed what Python agrees to print in decimal.
        return repr(x) if x.bit_length() <= 128 else "a huge number"


def invalid(path: str, value: object, expected: str) -> InvalidArgument:
    return InvalidArgument(f"rank table: {path} is {_Brief().repr(value)}; expected {expected}")


def missing(path: str, expected: str) -> InvalidArgument:
    return InvalidArgument(f"rank table: {path} is missing; expected {expected}")


def tidy_keys(value: object) -> dict[str, Any]:
    """A JSON object with its keys in plain form, so that "Host_IP " is not taken for unknown."""
    if not isinstance(value, dict):
        raise ValueError("a JSON object")
    tidy: dict[str, Any] = {}
    for key, item in value.items():
        name = key.strip().lower()
        if tidy.setdefault(name, item) is not item and tidy[name] != item:
            raise ValueError(f"one spelling of the key {_Brief().repr(name)}")
    return tidy


class Record(BaseModel):
    """A JSON object. Unknown keys are ignored, as the tools that write tables add their own."""

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, value: object) -> dict[str, Any]:
        return tidy_keys(value)

    @classmethod
    def read(cls, document: dict[str, Any]) -> Self:
        """Raises InvalidArgument for the first fault."""
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            fault = error.errors()[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
        path = "".join(steps).removeprefix(".")
        if fault["type"] == "missing":
            raise missing(path, "a value, as this key is required")
        raise invalid(path, fault["input"], fault["msg"].removeprefix("Value error, "))


def _integer(value: object, low: int = 0, high: int = _LARGEST_INTEGER) -> int:
    match value:
        case str() if _DECIMAL.fullmatch(value.strip()):
            value = int(value.strip())
        case float() if value.is_integer():
            value = int(value)
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"a whole number from {low} to {high}")
    return value


def _port(value: object) -> int:
    return _integer(value, 1, 65535)


def _identifier(value: object) -> str:
    if type(value) is int and 0 <= value <= _LARGEST_INTEGER:
        value = str(value)
    text = value.strip() if isinstance(value, str) else ""
    if not (text.isprintable() and 1 <= len(text.encode()) <= _LONGEST_ID):
        raise ValueError(f"printable text of 1 to {_LONGEST_ID} bytes")
    return text


def _address(value: object) -> str:
    address = canonical_ip(value.strip()) if isinstance(value, str) else None
    if address is None:
        raise ValueError("an IPv4 or IPv6 address")
    return address


def _addresses(value: object) -> tuple[str, ...]:
    if _is_blank(value):
        return ()
    parts = value.split(",") if isinstance(value, str) else [value]
    try:
        return tuple(dict.fromkeys(_address(part) for part in parts if not _is_blank(part)))
    except ValueError as error:
        raise ValueError(f"{error}, or several joined by commas") from None


def _filled_list(value: object) -> object:
    if not isinstance(value, list) or not value:
        raise ValueError("a list with at least one entry")
    return value


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _optional(parse: Callable[[object], object]) -> BeforeValidator:
    return BeforeValidator(lambda value: None if _is_blank(value) else parse(value))


_T = TypeVar("_T")

Integer = Annotated[int, BeforeValidator(lambda value: _integer(value))]
OptionalInteger = Annotated[int | None, _optional(_integer)]
OptionalPort = Annotated[int | None, _optional(_port)]
Identifier = Annotated[str, BeforeValidator(_identifier)]
OptionalAddress = Annotated[str | None, _optional(_address)]
Addresses = Annotated[tuple[str, ...], BeforeValidator(_addresses)]
# Without fail_fast, a table that is wrong throughout would cost an error object per entry.
FilledList = Annotated[list[_T], Field(fail_fast=True), BeforeValidator(_filled_list)]
