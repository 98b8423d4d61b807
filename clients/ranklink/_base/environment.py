"""Reading settings from arguments and variables."""

import os
from collections.abc import Callable

# Where a setting comes from, which is what an error about it names, and its value.
Given = tuple[str, object]


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def as_utf8(text: str) -> str:
    """A variable's value as every rank reads it, whatever its locale. It is not for paths."""
    return os.fsencode(text).decode(errors="surrogateescape")


def first_set(*names: str, parse: Callable[[str], object] = str) -> Given | None:
    """Text that does not parse is left to be refused."""
    for name in names:
        if text := variable(name):
            try:
                return name, parse(text)
            except ValueError:
                return name, text
    return None


def given(
    parameter: str, value: object, *names: str, parse: Callable[[str], object] = str
) -> Given | None:
    return first_set(*names, parse=parse) if value is None else (parameter, value)
