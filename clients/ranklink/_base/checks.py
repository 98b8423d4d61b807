"""Checks on arguments that several calls share."""

import operator
import os
import time
from contextlib import suppress
from numbers import Real
from typing import Any

from ranklink.errors import InvalidArgument

PathLike = str | os.PathLike[str]


def integer(operation: str, parameter: str, value: Any, low: int, high: int) -> int:
    if type(value) is int and low <= value <= high:
        return value
    with suppress(TypeError):
        if not isinstance(value, bool) and low <= operator.index(value) <= high:
            return operator.index(value)
    raise InvalidArgument.of(operation, parameter, value, f"an integer from {low} to {high}")


def flag(operation: str, parameter: str, value: object) -> bool:
    """It takes NumPy's and PyTorch's booleans too, and 0 and 1."""
    with suppress(RuntimeError, ValueError):
        if value in (False, True):
            return bool(value)
    raise InvalidArgument.of(operation, parameter, value, "True or False")


def text(operation: str, parameter: str, value: object, most_bytes: int) -> str:
    also = ""
    try:
        if isinstance(value, str) and 0 < len(value.encode()) <= most_bytes:
            return value
    except UnicodeEncodeError:
        also = ", with no lone surrogate"
    expected = f"text of 1 to {most_bytes} bytes of UTF-8{also}"
    raise InvalidArgument.of(operation, parameter, value, expected)


def choice(operation: str, parameter: str, value: object, choices: tuple[str, ...]) -> str:
    if isinstance(value, str) and (word := value.strip().lower()) in choices:
        return word
    raise InvalidArgument.of(operation, parameter, value, f"one of {', '.join(choices)}")


def seconds(operation: str, parameter: str, value: object) -> float:
    with suppress(OverflowError):
        if isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 0:
            return float(value)
    raise InvalidArgument.of(operation, parameter, value, "a number of seconds, 0 or more")


def deadline(operation: str, timeout: object, default: float) -> float:
    return time.monotonic() + (
        default if timeout is None else seconds(operation, "timeout", timeout)
    )


def integer_table(operation: str, rows: dict[str, Any]) -> object:
    """Equally long arrays of integers, as the rows of one int64 array."""
    import numpy as np  # Imported here, so that the daemon and the CLI start without it.

    arrays: list[Any] = []
    for name, row in rows.items():
        try:
            array = np.asarray(row)
        except (TypeError, ValueError):
            array = np.asarray(None)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise InvalidArgument.of(operation, name, row, "a flat array of integers")
        if arrays and len(array) != len(arrays[0]):
            expected = f"{len(arrays[0])}, the same as {next(iter(rows))}"
            raise InvalidArgument.of(operation, f"the length of {name}", len(array), expected)
        arrays.append(array)
    return np.stack(arrays, dtype=np.int64, casting="unsafe")


def integers(operation: str, parameter: str, values: Any, high: int) -> tuple[int, ...]:
    try:
        numbered = list(enumerate(values))
    except TypeError:
        raise InvalidArgument.of(operation, parameter, values, "a list of integers") from None
    return tuple(integer(operation, f"{parameter}[{n}]", value, 0, high) for n, value in numbered)


def splits(parameter: str, values: object, buffer: str, count: int, size: int) -> tuple[int, ...]:
    """How an all-to-all's buffer of `count` elements is cut up among `size` ranks."""
    if values is None:
        if count % size:
            expected = f"a multiple of {size}, or {parameter} to say how to cut it"
            raise InvalidArgument.of("all_to_all", f"the length of {buffer}", count, expected)
        return (count // size,) * size
    parts = integers("all_to_all", parameter, values, count)
    if len(parts) != size or sum(parts) != count:
        expected = f"{size} counts that add up to {count}, the elements of {buffer}"
        raise InvalidArgument.of("all_to_all", parameter, list(parts), expected)
    return parts
