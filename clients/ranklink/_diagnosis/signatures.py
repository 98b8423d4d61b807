"""A signature is the part of a collective's messages that says which call they belong to.

docs/wire.md gives the bits.
"""

from ranklink import _native
from ranklink.collectives.algorithms import Choice
from ranklink.collectives.schedule import Operation
from ranklink.errors import Mismatch

Signature = tuple[int, int]

_OPERATIONS = dict(enumerate(Operation))
_REDUCE_OPS = dict(enumerate(("none", "sum", "prod", "min", "max", "avg", "band", "bor", "bxor")))


def _fields(signature: Signature) -> dict[str, object]:
    """In the order of comparison: a different count may be why the algorithms differ."""
    tag, detail = signature
    return {
        "collective": _OPERATIONS.get(tag >> 36 & 15, "an unknown one"),
        "dtype": _native.dtype_name(detail >> 48),
        "count": detail & (1 << 48) - 1,
        "reduce op": _REDUCE_OPS.get(tag >> 32 & 15, "an unknown one"),
        "root": tag & (1 << 20) - 1,
        "algorithm": Choice.from_code(tag >> 20 & 0xFFF),
    }


def operation_of(signature: Signature) -> str:
    return str(_fields(signature)["collective"]) if signature[1] else "run"


def mismatch(group: str, number: int, *sides: tuple[int, Signature]) -> Mismatch:
    """Each side is a rank and its signature."""
    (low, ours), (high, theirs) = ((rank, _fields(each)) for rank, each in sorted(sides))
    field = next((name for name in ours if ours[name] != theirs[name]), "algorithm")
    return Mismatch(
        f"{field} differs in collective {number} of group {group!r}: rank {low} has "
        f"{ours[field]} and rank {high} has {theirs[field]}",
        ranks=[low, high],
    )
