"""Our errors, as ones that PyTorch's users catch too."""

from typing import Any

import torch.distributed as dist

from ranklink.errors import Error


def _twin(kind: type[Error]) -> type[Error]:
    def reduce(error: Error) -> tuple[Any, ...]:
        return kind, error.args, error.__dict__

    members = {"__module__": "ranklink", "__reduce__": reduce}
    return type(kind.__name__, (kind, dist.DistBackendError), members)


_TWINS = {kind: _twin(kind) for kind in Error.__subclasses__()}


class _Translated:
    """A class, since a generator would be a fifth of a small collective's time."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Error) and kind in _TWINS:
            twin = _TWINS[type(error)](str(error))
            twin.__dict__ |= error.__dict__
            raise twin.with_traceback(error.__traceback__) from None


translated = _Translated()
