"""Numbers of bytes, as people type and read them."""

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def size(text: str) -> int:
    """Reads 8, 4K or 64MiB."""
    number = text.strip().upper().removesuffix("B").removesuffix("I")
    unit = number[-1:] if number[-1:] in _UNITS else ""
    nbytes = int(number.removesuffix(unit)) * _UNITS[unit]
    if nbytes < 1:
        raise ValueError(text)
    return nbytes


def shown(nbytes: int) -> str:
    unit = max(
        (u for u, factor in _UNITS.items() if factor <= nbytes), key=_UNITS.__getitem__, default=""
    )
    return f"{nbytes / _UNITS[unit]:.4g} {unit}{'iB' if unit else 'B'}"
