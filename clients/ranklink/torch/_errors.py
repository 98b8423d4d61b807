"""Raises each ranklink error as a subclass that is also PyTorch's DistBackendError."""

from typing import Any

import torch.distributed as dist

from ranklink.errors import Error


def _with_torch_base(kind: type[Error]) -> type[Error]:
    def reduce(error: Error) -> tuple[Any, ...]:
        return kind, error.args, error.__dict__

    members = {"__module__": "ranklink", "__reduce__": reduce}
    return type(kind.__name__, (kind, dist.DistBackendError), members)


_TRANSLATIONS = {kind: _with_torch_base(kind) for kind in Error.__subclasses__()}


class _Translated:
    """Not a `contextmanager`, which would take a fifth of a small collective's time."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Error) and kind in _TRANSLATIONS:
            translation = _TRANSLATIONS[type(error)](str(error))
            translation.__dict__ |= error.__dict__
            raise translation.with_traceback(error.__traceback__) from None


translated = _Translated()
