"""Checks on arguments that several calls share."""

import math
import operator
import time
from numbers import Real
from typing import Any

from ranklink.errors import InvalidArgument

_TRANSPORTS = ("shm", "tcp", "rdma")


def integer(operation: str, parameter: str, value: Any, low: int, high: int) -> int:
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_integer or not low <= operator.index(value) <= high:
        raise InvalidArgument.of(operation, parameter, value, f"an integer from {low} to {high}")
    return operator.index(value)


def text(operation: str, parameter: str, value: object, most_bytes: int) -> str:
    expected = f"text of 1 to {most_bytes} bytes of UTF-8"
    try:
        if isinstance(value, str) and 0 < len(value.encode()) <= most_bytes:
            return value
    except UnicodeEncodeError:
        expected += ", with no lone surrogate"
    raise InvalidArgument.of(operation, parameter, value, expected)


def choice(operation: str, parameter: str, value: object, choices: tuple[str, ...]) -> str:
    if isinstance(value, str) and (word := value.strip().lower()) in choices:
        return word
    raise InvalidArgument.of(operation, parameter, value, f"one of {', '.join(choices)}")


def transport(operation: str, parameter: str, value: object) -> str:
    """Empty if the daemon is to choose."""
    return "" if value is None else choice(operation, parameter, value, _TRANSPORTS)


def seconds(operation: str, parameter: str, value: object) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or math.isnan(value) or value < 0:
        raise InvalidArgument.of(operation, parameter, value, "a number of seconds, 0 or more")
    return float(value)


def deadline(operation: str, timeout: object, default: float) -> float:
    return time.monotonic() + (
        default if timeout is None else seconds(operation, "timeout", timeout)
    )


def integer_table(operation: str, rows: dict[str, Any]) -> object:
    """Equally long arrays of integers, as the rows of one int64 array."""
    import numpy as np  # Here, so that the daemon and the CLI start without it.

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
