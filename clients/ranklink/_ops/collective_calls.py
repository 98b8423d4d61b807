"""A group's collectives. The native group checks their arguments."""

from collections.abc import Iterable
from typing import Any, Literal

from ranklink import _native
from ranklink._async.steps import run
from ranklink._ops.communicator import Communicator
from ranklink._ops.recorded import RecordedCollective
from ranklink._ops.running_collective import Collective
from ranklink.work import Work


class CollectiveCalls:
    """The collectives of `Group`. They repeat themselves, since a shared wrapper would be slow."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._compile = communicator.compile
        native = communicator.native
        self._barrier = native.barrier
        self._all_reduce = native.all_reduce
        self._reduce = native.reduce
        self._broadcast = native.broadcast
        self._all_gather = native.all_gather
        self._reduce_scatter = native.reduce_scatter
        self._gather = native.gather
        self._scatter = native.scatter
        self._all_to_all = native.all_to_all

    def _run_collective(
        self, pending: _native.Pending | Literal[True], timeout: float | None, async_op: bool
    ) -> Any:
        if pending is True:
            return Work(RecordedCollective(self._communicator)) if async_op else None
        collective = Collective(self._communicator, pending, timeout)
        return Work(collective) if async_op else run(collective.finish())

    def barrier(
        self, algorithm: str | None = None, timeout: float | None = None, async_op: bool = False
    ) -> Any:
        """Returns once every rank has called it."""
        pending = self._barrier(None, None, None, algorithm, self._compile, timeout, async_op)
        return pending and self._run_collective(pending, timeout, async_op)

    def all_reduce(
        self,
        buffer: object,
        op: str = "sum",
        algorithm: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Reduces all ranks' buffers in place. Every rank gets the same bits.

        `op` is `sum`, `prod`, `min`, `max` or `avg`; for integers and bool also `band`, `bor` or
        `bxor`. Complex numbers take only `sum` and `avg`. Integers wrap round, and their `avg`
        rounds toward zero. A NaN at any rank gives a NaN.
        """
        pending = self._all_reduce(buffer, op, None, algorithm, self._compile, timeout, async_op)
        return pending and self._run_collective(pending, timeout, async_op)

    def reduce(
        self,
        buffer: object,
        dst: int,
        op: str = "sum",
        algorithm: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """As `all_reduce`, but only `dst`'s buffer is written."""
        pending = self._reduce(buffer, op, dst, algorithm, self._compile, timeout, async_op)
        return pending and self._run_collective(pending, timeout, async_op)

    def broadcast(
        self,
        buffer: object,
        src: int,
        algorithm: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Copies `src`'s buffer into everyone's."""
        pending = self._broadcast(buffer, src, None, algorithm, self._compile, timeout, async_op)
        return pending and self._run_collective(pending, timeout, async_op)

    def all_gather(
        self,
        out: object,
        part: object,
        algorithm: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Fills `out` with every rank's part, in rank order."""
        pending = self._all_gather(out, part, None, algorithm, self._compile, timeout, async_op)
        return pending and self._run_collective(pending, timeout, async_op)

    def reduce_scatter(
        self,
        part: object,
        whole: object,
        op: str = "sum",
        algorithm: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Leaves in rank r's `part` the reduction of everyone's r-th block of `whole`."""
        pending = self._reduce_scatter(part, whole, op, algorithm, self._compile, timeout, async_op)
        return pending and self._run_collective(pending, timeout, async_op)

    def gather(
        self,
        out: object,
        part: object,
        dst: int,
        algorithm: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Fills `dst`'s `out` with every rank's part. The others may pass `None`."""
        pending = self._gather(out, part, dst, algorithm, self._compile, timeout, async_op)
        return pending and self._run_collective(pending, timeout, async_op)

    def scatter(
        self,
        part: object,
        whole: object,
        src: int,
        algorithm: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Gives rank r the r-th block of `src`'s `whole`. The others may pass `None`."""
        pending = self._scatter(part, whole, src, algorithm, self._compile, timeout, async_op)
        return pending and self._run_collective(pending, timeout, async_op)

    def all_to_all(
        self,
        out: object,
        data: object,
        out_splits: Iterable[int] | None = None,
        in_splits: Iterable[int] | None = None,
        algorithm: str | None = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any:
        """Sends rank r the r-th block of `data`, and fills `out` with a block from each rank.

        Splits count elements, and are equal by default. With lists of buffers, their lengths are
        the splits.
        """
        splits = None if out_splits is None and in_splits is None else (out_splits, in_splits)
        pending = self._all_to_all(out, data, splits, algorithm, self._compile, timeout, async_op)
        return pending and self._run_collective(pending, timeout, async_op)
