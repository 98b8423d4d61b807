"""Hides a difference between the supported releases of protobuf."""

from typing import Any


def is_repeated(field: Any) -> bool:
    """Whether a FieldDescriptor, of any of protobuf's implementations, is of a list or a map.

    protobuf 4 has no `is_repeated`, and 7 has no `label`. In both, only such a field's default
    value is a list.
    """
    return isinstance(field.default_value, list)
