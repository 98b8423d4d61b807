"""Turns a rank table's bytes into JSON values, allowing comments and trailing commas."""

import gzip
import io
import json
import re
import zlib
from contextlib import suppress

import pyjson5

from ranklinkd.topology.address_lists import Compactor

_MAX_TABLE_BYTES = 256 << 20
_EXCERPT = 30
# pyjson5 gives the position only in its message, as a count of characters from 1.
_POSITION = re.compile(r" (?:starting )?near (\d+)")


def is_gzip(data: bytes | memoryview) -> bool:
    return data[:2] == b"\x1f\x8b"


def _unpacked(data: bytes | memoryview) -> bytes:
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(_MAX_TABLE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"it is damaged ({error}); expected a whole gzip file") from None


def parse(data: bytes | memoryview) -> object:
    """Raises ValueError, with the line, for anything but JSON5 in UTF-8."""
    if is_gzip(data):
        data = _unpacked(data)
    if len(data) > _MAX_TABLE_BYTES:
        raise ValueError(
            f"it has {len(data):,} bytes or more; expected at most {_MAX_TABLE_BYTES >> 20} MiB"
        )
    try:
        text = str(data, "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} has the byte {error.object[error.start]:#04x}; "
            "expected UTF-8 text, so save the file as UTF-8"
        ) from None
    del data
    if not text or text.isspace():
        raise ValueError("it is empty; expected a JSON object")
    # Large tables are written by programs, so they are plain JSON. Only the standard parser has the
    # hook that compacts address lists while it parses.
    with suppress(ValueError, RecursionError):
        return json.loads(text, object_hook=Compactor().compact)
    try:
        return pyjson5.decode(text)
    except pyjson5.Json5DecoderException as error:
        raise ValueError(_explain(error, text)) from None
    except (ValueError, OverflowError):
        # pyjson5 lets chr() fail, with no position.
        raise ValueError("a \\U escape is beyond the range of Unicode") from None


def _explain(error: pyjson5.Json5DecoderException, text: str) -> str:
    message = error.message or ""
    match = _POSITION.search(message)
    position = max(int(match[1]) - 1, 0) if match else 0
    if isinstance(error, pyjson5.Json5ExtraData):
        # Here the position is that of the last good character.
        position = len(text) - len(text[position + 1 :].lstrip())
        reason = "expected nothing after the table"
    else:
        reason = _plain(_POSITION.sub("", message))

    start = text.rfind("\n", 0, position) + 1
    after = text[position : position + _EXCERPT].partition("\n")[0]
    excerpt = (text[max(start, position - _EXCERPT) : position] + after).strip()
    line = text.count("\n", 0, start) + 1
    return f"bad JSON at line {line}, column {position - start + 1}, near {excerpt!r}: {reason}"


def _plain(message: str) -> str:
    """Rewrites "Expected b'comma' or U+005d" as "expected comma or ']'"."""
    message = re.sub(r"b'([^']*)'", r"\1", message[:1].lower() + message[1:])
    message = message.replace("JSON5Value", "a value").replace("IdentifierStart", "a key")
    message = message.replace("unclosed NumericLiteral", "malformed number")
    return re.sub(r"U\+(00[0-7][0-9a-f])\b", lambda code: repr(chr(int(code[1], 16))), message)
