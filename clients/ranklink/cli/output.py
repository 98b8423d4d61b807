"""Reports for terminals and for programs."""

import json
import pwd
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from ranklink._protobuf import is_repeated

_WIDEST_NAME = 39


def printable(value: object) -> str:
    """Escapes what would break a line or steer a terminal. Names and tags are users' text."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def wire_text(argument: str) -> str:
    """A command-line argument, which need not be UTF-8, as protobuf will take it."""
    return argument.encode(errors="replace").decode()


def _width(text: str) -> int:
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def _fitting(characters: Iterable[str], room: int) -> list[str]:
    kept = []
    for character in characters:
        if (room := room - _width(character)) < 0:
            break
        kept.append(character)
    return kept


def brief(name: str) -> str:
    """Keeps one long name from widening a table. Names tend to differ at their ends."""
    text = printable(name)
    if _width(text) <= _WIDEST_NAME:
        return text
    room = (_WIDEST_NAME - len("...")) // 2
    return "".join([*_fitting(text, room), "...", *reversed(_fitting(reversed(text), room))])


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    """In its two largest units."""
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour:02}h"
    if hours:
        return f"{hours}h{minute:02}m"
    return f"{minutes}m{second:02}s" if minutes else f"{second}s"


def users(uids: Iterable[int]) -> str:
    return ",".join(map(_user, uids)) or "-"


@cache
def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    return [
        "  ".join(c + " " * (w - _width(c)) for c, w in zip(line, widths, strict=True)).rstrip()
        for line in lines
    ]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(*table(header, rows), sep="\n")


def plain(message: Message) -> dict[str, Any]:
    """Every field under its own name. protobuf's own JSON would turn 64-bit numbers into text."""

    def convert(field: Any, value: Any) -> Any:
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            return plain(value)
        return value.hex() if isinstance(value, bytes) else value

    def convert_all(field: Any, values: Any) -> Any:
        if isinstance(values, Mapping):
            inner = field.message_type.fields_by_name["value"]
            return {key: convert(inner, values[key]) for key in sorted(values)}
        return [convert(field, item) for item in values]

    return {
        field.name: convert_all(field, getattr(message, field.name))
        if is_repeated(field)
        else None
        if field.has_presence and not message.HasField(field.name)
        else convert(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
    }


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))
