"""JSON objects that know their path, so that every refusal can give it."""

import reprlib
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

from ranklink.errors import InvalidArgument

T = TypeVar("T")
Parser = Callable[[object], T]
"""Raises ValueError with what it expected."""


class _Brief(reprlib.Repr):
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


class Record:
    """Unknown keys are ignored, as the tools that write tables add their own."""

    __slots__ = ("_index", "_key", "_owner", "values")

    def __init__(self, value: object, owner: "Record | str", key: str = "", index: int = -1):
        """The owner of a file's top level is what errors call that file."""
        self._owner, self._key, self._index = owner, key, index
        if not isinstance(value, dict):
            raise self._fault(self.path or "the top level", value, "a JSON object")
        self.values: dict[str, Any] = value if _are_tidy(*value) else self._tidied(value)

    def _tidied(self, value: dict[str, Any]) -> dict[str, Any]:
        """So that "Host_IP " is not taken for an unknown key."""
        tidy: dict[str, Any] = {}
        for key, item in value.items():
            name = key.strip().lower()
            if tidy.setdefault(name, item) is not item and tidy[name] != item:
                expected = f"one spelling of the key {_Brief().repr(name)}"
                raise self._fault(self.path or "the top level", value, expected)
        return tidy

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

    def _fault(self, path: str, value: object, expected: str) -> InvalidArgument:
        return InvalidArgument(
            f"{self.source}: {path} is {_Brief().repr(value)}; expected {expected}"
        )

    def invalid(self, key: str, expected: str) -> InvalidArgument:
        if key in self.values:
            return self._fault(self.path_of(key), self.values[key], expected)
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

    def record(self, key: str) -> "Record | None":
        return None if is_blank(value := self.values.get(key)) else Record(value, self, key)

    def records(self, key: str, *, may_be_empty: bool = False) -> Iterator["Record"]:
        items = self.values.get(key)
        if not isinstance(items, list) or not (items or may_be_empty):
            raise self.invalid(key, "a list" if may_be_empty else "a list with at least one entry")
        return (Record(item, self, key, index) for index, item in enumerate(items))


@lru_cache(maxsize=64)
def _are_tidy(*keys: str) -> bool:
    return all(key == key.strip().lower() for key in keys)


class Unique:
    """Refuses a value that an earlier record has."""

    def __init__(self, key: str, expected: str = "a unique value") -> None:
        self._key, self._expected = key, expected
        self._holders: dict[Hashable, Record] = {}

    def claim(self, record: Record, parse: Parser[T]) -> T:
        value = record.required(self._key, parse)
        if (holder := self._holders.setdefault(value, record)) is not record:
            raise record.invalid(self._key, f"{self._expected}, but {holder.path} has it too")
        return value
