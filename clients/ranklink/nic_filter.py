"""Lists that choose NICs by name, in NCCL's syntax. The daemon and the ranks both read them."""

import re
from dataclasses import dataclass
from typing import Self

MAX_LENGTH = 1024
MAX_NEAREST = 16
"""How many devices a rank may name as its nearest."""
EXPECTED = "device names joined by commas, such as mlx5 or =mlx5_0:1,mlx5_1 or ^=mlx5_4"

_ENTRY = re.compile(r"([^\s:,=^'\"]+)(?::([0-9]{1,3}))?")
_LEADING_NUMBER = re.compile(r"\s*[+-]?[0-9]{1,9}")
_MAX_PORT = 255


@dataclass(frozen=True, slots=True)
class NicFilter:
    entries: tuple[tuple[str, int | None], ...] = ()
    """Names, each with a port or None for all. No entry at all matches every NIC."""
    is_exact: bool = False
    """Whether the names are whole, or prefixes."""
    excludes: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError for what NCCL would silently misread. Spaces are harmless."""
        parts, is_exact, excludes = _split(re.sub(r"\s*([,:=^])\s*", r"\1", text.strip()))
        entries = [_ENTRY.fullmatch(part) for part in parts]
        ports = [int(each[2]) for each in entries if each and each[2]]
        is_sound = entries and all(entries) and all(1 <= port <= _MAX_PORT for port in ports)
        if not (is_sound and len(text) <= MAX_LENGTH and "".join(parts).isprintable()):
            raise ValueError(f"expected {EXPECTED}")
        named = tuple((each[1], int(each[2]) if each[2] else None) for each in entries if each)
        return cls(named, is_exact, excludes)

    @classmethod
    def parse_as_nccl(cls, text: str) -> Self:
        """Takes any text. What follows a port, NCCL's rail and plane, is dropped."""
        parts, is_exact, excludes = _split(text)
        fields = (f"{part}:".split(":") for part in parts)
        return cls(tuple((name, _port(p)) for name, p, *_ in fields if name), is_exact, excludes)

    def allows(self, name: str, port: int | None = None) -> bool:
        is_listed = not self.entries or any(
            (name == listed if self.is_exact else name.startswith(listed))
            and (port is None or number in (None, port))
            for listed, number in self.entries
        )
        return is_listed != self.excludes

    def __str__(self) -> str:
        names = (name if port is None else f"{name}:{port}" for name, port in self.entries)
        return "^" * self.excludes + "=" * self.is_exact + ",".join(names)


def _split(text: str) -> tuple[list[str], bool, bool]:
    rest = text.removeprefix("^")
    parts = [part for part in rest.removeprefix("=").split(",") if part]
    return parts, rest.startswith("="), text.startswith("^")


def _port(text: str) -> int | None:
    """As C's atoi reads it. NCCL takes -1 for any port."""
    number = int(found[0]) if (found := _LEADING_NUMBER.match(text)) else 0
    return None if not text or number == -1 else number
