"""Operations that run while their caller does something else."""

from collections.abc import Generator
from typing import Any, Protocol

from ranklink._async.steps import Steps, run, run_async


class Operation(Protocol):
    def done(self) -> bool: ...

    def join(self, timeout: float | None) -> Steps[int | None]: ...


class BaseWork:
    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def done(self) -> bool:
        """Whether the operation has ended, in success or failure."""
        return self._operation.done()

    def __await__(self) -> Generator[Any, None, int | None]:
        return run_async(self._operation.join(None)).__await__()


class Work(BaseWork):
    """An operation in flight, from `async_op=True`. Under asyncio it can be awaited.

    The operation goes on even if this is dropped. A transfer's own `timeout` is only the default
    for `wait`, while a collective's limits the collective itself.
    """

    def wait(self, timeout: float | None = None) -> int | None:
        """Waits for the operation and raises its error, if any. Returns a receive's source.

        A `Timeout` here leaves the operation running, and the wait can be repeated.
        """
        return run(self._operation.join(timeout))
