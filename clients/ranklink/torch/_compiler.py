"""Makes torch.compile treat this back end as it treats one that is written in C++."""

from collections.abc import Callable
from inspect import isfunction
from typing import Any, TypeVar

import torch

Class = TypeVar("Class", bound=type)

_frames = torch._C._dynamo.eval_frame


def untraced(kind: Class) -> Class:
    """Keeps Dynamo out of a class's methods, and out of all that they call."""
    for name, method in list(vars(kind).items()):
        if isfunction(method) and not name.startswith("__"):
            setattr(kind, name, _untraced(method))
    return kind


def _untraced(method: Any) -> Callable[..., Any]:
    if not hasattr(_frames, "set_code_exec_strategy"):
        return torch.compiler.disable(method)  # type: ignore[no-any-return]
    # Unlike torch.compiler.disable, this costs a call nothing, and does not import Dynamo.
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(method.__code__, _frames._FrameExecStrategy(skip, skip))
    method._torchdynamo_disable = True
    return method  # type: ignore[no-any-return]
