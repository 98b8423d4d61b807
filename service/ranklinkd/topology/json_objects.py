"""JSON objects that know their path in the file, so that every error can give it."""

import reprlib
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

from ranklink.errors import InvalidArgument

T = TypeVar("T")
Parser = Callable[[object], T]
"""Raises ValueError with what it expected."""


class _ShortRepr(reprlib.Repr):
    """A repr of bounded size and cost, since a value can be as large as the table."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 1
        self.maxstring = 120

    def repr_int(self, x: int, level: int) -> str:
        # A hex literal can exceed what Python agrees to print in decimal.
        return repr(x) if x.bit_length() <= 128 else "a huge number"


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


class JsonObject:
    """Unknown keys are ignored, as the tools that write tables add their own."""

    __slots__ = ("_index", "_key", "_owner", "values")

    def __init__(self, value: object, owner: "JsonObject | str", key: str = "", index: int = -1):
        """`owner` is the enclosing object or, at the top level, what errors call the file."""
        self._owner, self._key, self._index = owner, key, index
        if not isinstance(value, dict):
            raise self._error(self.path or "the top level", value, "a JSON object")
        self.values: dict[str, Any] = value if _are_normalized(*value) else self._normalized(value)

    def _normalized(self, value: dict[str, Any]) -> dict[str, Any]:
        """Strips the keys and lowers their case, so that "Host_IP " is recognised."""
        normalized: dict[str, Any] = {}
        for key, item in value.items():
            name = key.strip().lower()
            if normalized.setdefault(name, item) is not item and normalized[name] != item:
                expected = f"one spelling of the key {_ShortRepr().repr(name)}"
                raise self._error(self.path or "the top level", value, expected)
        return normalized

    @property
    def path(self) -> str:
        if isinstance(self._owner, str):
            return ""
        return self._owner.path_of(self._key) + (f"[{self._index}]" if self._index >= 0 else "")

    def path_of(self, key: str) -> str:
        return f"{self.path}.{key}".removeprefix(".")

    @property
    def source(self) -> str:
        return self._owner if isinstance(self._owner, str) else self._owner.source

    def _error(self, path: str, value: object, expected: str) -> InvalidArgument:
        return InvalidArgument(
            f"{self.source}: {path} is {_ShortRepr().repr(value)}; expected {expected}"
        )

    def invalid(self, key: str, expected: str) -> InvalidArgument:
        if key in self.values:
            return self._error(self.path_of(key), self.values[key], expected)
        return InvalidArgument(
            f"{self.source}: {self.path_of(key)} is missing; expected {expected}"
        )

    def required(self, key: str, parse: Parser[T]) -> T:
        try:
            return parse(self.values.get(key))
        except ValueError as error:
            raise self.invalid(key, str(error)) from None

    def optional(self, key: str, parse: Parser[T]) -> T | None:
        value = self.values.get(key)
        return None if value is None or is_blank(value) else self.required(key, parse)

    def child(self, key: str) -> "JsonObject | None":
        return None if is_blank(value := self.values.get(key)) else JsonObject(value, self, key)

    def children(self, key: str, *, may_be_empty: bool = False) -> Iterator["JsonObject"]:
        items = self.values.get(key)
        if not isinstance(items, list) or not (items or may_be_empty):
            raise self.invalid(key, "a list" if may_be_empty else "a list with at least one entry")
        return (JsonObject(item, self, key, index) for index, item in enumerate(items))


@lru_cache(maxsize=64)
def _are_normalized(*keys: str) -> bool:
    return all(key == key.strip().lower() for key in keys)


class Unique:
    """Refuses a value that an earlier entry has."""

    def __init__(self, key: str, expected: str = "a unique value") -> None:
        self._key, self._expected = key, expected
        self._holders: dict[Hashable, JsonObject] = {}

    def claim(self, entry: JsonObject, parse: Parser[T]) -> T:
        value = entry.required(self._key, parse)
        if (holder := self._holders.setdefault(value, entry)) is not entry:
            raise entry.invalid(self._key, f"{self._expected}, but {holder.path} has it too")
        return value
