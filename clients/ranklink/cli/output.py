"""Reports for terminals and for programs."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message


def printable(value: object) -> str:
    """Escapes what would break a line or steer a terminal. Names and tags are users' text."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def wire_text(argument: str) -> str:
    """A command-line argument, which need not be UTF-8, as protobuf will take it."""
    return argument.encode(errors="replace").decode()


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (c + " " * (width - _width(c)) for c, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip())


def plain(message: Message) -> dict[str, Any]:
    """Every field under its own name. protobuf's own JSON would turn 64-bit numbers into text."""

    def convert(field: Any, value: Any) -> Any:
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            return plain(value)
        return value.hex() if isinstance(value, bytes) else value

    return {
        field.name: [convert(field, item) for item in getattr(message, field.name)]
        if field.is_repeated
        else None
        if field.has_presence and not message.HasField(field.name)
        else convert(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
    }


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))
