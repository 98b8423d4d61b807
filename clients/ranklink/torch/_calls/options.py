"""PyTorch's options, and the short forms that its methods take in their place."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ranklink.errors import InvalidArgument

_KIND = dist.ReduceOp.RedOpType
_OPS = {
    _KIND.SUM: "sum",
    _KIND.PREMUL_SUM: "sum",
    _KIND.AVG: "avg",
    _KIND.PRODUCT: "prod",
    _KIND.MIN: "min",
    _KIND.MAX: "max",
    _KIND.BAND: "band",
    _KIND.BOR: "bor",
    _KIND.BXOR: "bxor",
}

COMBINE = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


@dataclass
class _ShortForm:
    rootRank: int  # noqa: N815
    reduceOp: Any  # noqa: N815
    timeout: timedelta
    asyncOp: bool = True  # noqa: N815


def bind(
    arguments: tuple[Any, ...], keywords: dict[str, Any], arity: int, short_form: tuple[str, ...]
) -> tuple[tuple[Any, ...], Any]:
    """A call's `arity` operands and its options, for which `short_form` names the alternative."""
    # PyTorch's names for operands vary, but outputs precede inputs, and tensors their splits.
    named = [name for name in keywords if name.startswith(("tensor", "output", "input"))]
    named.sort(key=lambda name: ("split" in name, name.startswith("input")))
    operands, rest = (*arguments[:arity], *map(keywords.pop, named)), arguments[arity:]
    if options := keywords.pop("opts", None):
        rest += (options,)
    if len(operands) == arity:
        if len(rest) == 1 and not keywords and hasattr(rest[0], "timeout"):
            return operands, rest[0]
        if len(rest) <= len(short_form) and keywords.keys() <= set(short_form[len(rest) :]):
            given = dict(zip(short_form, rest, strict=False)) | keywords
            op, timeout = given.get("op", _KIND.SUM), given.get("timeout") or timedelta()
            return operands, _ShortForm(given.get("root", 0), op, timeout)
    raise TypeError(f"expected {arity} operands and then opts, or else {', '.join(short_form)}")


def reduction(options: Any) -> tuple[str, Any]:
    """The op, and the factor that PREMUL_SUM applies first."""
    given = options.reduceOp
    kind = getattr(given, "op", given)
    if kind not in _OPS:
        raise InvalidArgument.of("reduce", "op", kind, "a ReduceOp other than UNUSED")
    return _OPS[kind], given.__getstate__()[1] if kind == _KIND.PREMUL_SUM else None
