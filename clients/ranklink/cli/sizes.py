"""Numbers of bytes, as people type and read them."""

from argparse import ArgumentTypeError

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def size(text: str) -> int:
    """Reads 8, 4K or 64MiB."""
    number = text.strip().upper().removesuffix("B").removesuffix("I")
    unit = number[-1:] if number[-1:] in _UNITS else ""
    digits = number.removesuffix(unit).strip()
    if not digits.isdecimal() or int(digits) < 1:
        expected = "a whole number from 1, perhaps with K, M or G, such as 8, 4K or 64M"
        raise ArgumentTypeError(f"{text!r} is not a size; expected {expected}")
    return int(digits) * _UNITS[unit]


def shown(nbytes: int) -> str:
    unit = max(
        (u for u, factor in _UNITS.items() if factor <= nbytes), key=_UNITS.__getitem__, default=""
    )
    return f"{nbytes / _UNITS[unit]:.4g} {unit}{'iB' if unit else 'B'}"
