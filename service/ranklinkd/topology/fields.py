"""The kinds of value that rank tables hold. Each parser raises ValueError with what it expected."""

import re
import unicodedata
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton

from ranklinkd.addresses import canonical_ip
from ranklinkd.topology.json_objects import JsonObject, Parser, T, is_blank

MAX_INTEGER = 2**32 - 1
_DECIMAL = re.compile(r"-?[0-9]{1,20}")
_is_plain_eid = re.compile(r"[0-9a-f]{32}").fullmatch
_MAX_ADDRESSES = 64
_EID = re.compile(r"\s*(?:0[xX])?([0-9a-fA-F]{32})\s*")


def integer_in(low: int, high: int) -> Parser[int]:
    def parse(value: object) -> int:
        if type(value) is int and low <= value <= high:
            return value
        if isinstance(value, str) and _DECIMAL.fullmatch(value.strip()):
            value = int(value.strip())
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not low <= value <= high:
            raise ValueError(f"a whole number from {low} to {high}")
        return value

    return parse


def text_up_to(longest: int) -> Parser[str]:
    def parse(value: object) -> str:
        if type(value) is int and 0 <= value <= MAX_INTEGER:
            value = str(value)
        # Names are compared, and editors differ in how they compose an accent.
        text = unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else ""
        if not (text.isprintable() and 1 <= len(text.encode()) <= longest):
            raise ValueError(f"printable text of 1 to {longest} bytes")
        return text

    return parse


def one_of(*names: str) -> Parser[str]:
    """In any letter case."""
    spellings = {name.lower(): name for name in names}

    def parse(value: object) -> str:
        if isinstance(value, str) and (name := spellings.get(value.strip().lower())):
            return name
        raise ValueError(f"one of {', '.join(names)}")

    return parse


def set_of(parse_item: Parser[T], limit: int) -> Parser[tuple[T, ...]]:
    """A list of 1 to `limit` different items, in their order."""

    def parse(value: object) -> tuple[T, ...]:
        expected = f"a list of 1 to {limit} different entries"
        if not isinstance(value, list) or not 1 <= len(value) <= limit:
            raise ValueError(expected)
        try:
            items = tuple(map(parse_item, value))
        except ValueError as error:
            raise ValueError(f"{expected}, each {error}") from None
        if len(set(items)) < len(items):
            raise ValueError(expected)
        return items

    return parse


integer = integer_in(0, MAX_INTEGER)
port = integer_in(1, 65535)
identifier = text_up_to(64)
port_name = text_up_to(32)


def version(value: object) -> float | None:
    """As a number, so that 2, 2.0 and "2.0" are one version."""
    try:
        return float(str(value))
    except ValueError:
        return None


def address(value: object) -> str:
    text = value.strip() if isinstance(value, str) else ""
    family = AF_INET6 if ":" in text else AF_INET
    try:
        # A large table needs the speed: this is twenty times as fast as canonical_ip. The two spell
        # an address alike unless it has a zone or embeds an IPv4 address.
        quick = inet_ntop(family, inet_pton(family, text))
        if family == AF_INET or "." not in quick:
            return quick
    except (OSError, ValueError):
        pass
    if canonical := canonical_ip(text):
        return canonical
    raise ValueError("an IPv4 or IPv6 address")


def addresses(value: object) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else [value]
    # Each address is paired with each backup, and every node receives all the pairs.
    if len(parts) > _MAX_ADDRESSES:
        raise ValueError(f"at most {_MAX_ADDRESSES} addresses")
    try:
        return tuple(dict.fromkeys(address(part) for part in parts if not is_blank(part)))
    except ValueError as error:
        raise ValueError(f"{error}, or several joined by commas") from None


def eid(value: object) -> str:
    if type(value) is str and _is_plain_eid(value):
        return value
    if isinstance(value, str) and (match := _EID.fullmatch(value)):
        return match[1].lower()
    raise ValueError("an EID of 32 hex digits")


def check_count(entry: JsonObject, key: str, count: int, what: str) -> None:
    if entry.optional(key, integer) not in (None, count):
        raise entry.invalid(key, f"{count}, {what}")


def check_ranks(entries: list[JsonObject]) -> list[int]:
    """Returns the entries' `rank_id`s, which must be 0 to N-1, in any order."""
    ranks = [entry.required("rank_id", integer) for entry in entries]
    size = len(ranks)
    absent = min(set(range(size)).difference(ranks), default=None)
    if absent is None:
        return ranks
    # With a rank absent, some entry must be a repeat or out of range.
    expected = f"each of the ranks 0 to {size - 1} once, but rank {absent} is missing"
    seen: dict[int, JsonObject] = {}
    for rank, entry in zip(ranks, entries, strict=True):
        if rank in seen:
            raise entry.invalid("rank_id", f"{expected} and {seen[rank].path} has {rank} too")
        if rank >= size:
            raise entry.invalid("rank_id", expected)
        seen[rank] = entry
    raise AssertionError(expected)


class AddressOwners:
    """Ranks on one server may share an address; two servers may not."""

    def __init__(self) -> None:
        self._owners: dict[str, tuple[str, JsonObject]] = {}

    def claim(self, address: str, server: str, entry: JsonObject, key: str) -> None:
        owner, first = self._owners.setdefault(address, (server, entry))
        if owner != server:
            expected = f"an address of this server alone, but {first.path} has it too ({address})"
            raise entry.invalid(key, expected)
