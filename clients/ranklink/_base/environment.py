"""Reading settings from arguments and variables."""

import os
from collections.abc import Callable

Given = tuple[str, object]
"""The name of the argument or variable that gave a setting, for error messages, and its value."""


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def as_utf8(text: str) -> str:
    """Decodes a variable the same way in every locale, so that ranks agree. Not for paths."""
    return os.fsencode(text).decode(errors="surrogateescape")


def first_set(*names: str, parse: Callable[[str], object] = str) -> Given | None:
    """The first of these variables that is set. If it does not parse, its value is the text."""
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
    """The argument or, if it is None, the first of these variables that is set."""
    return first_set(*names, parse=parse) if value is None else (parameter, value)
