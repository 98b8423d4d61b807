"""A process group for torchft, which must be installed."""

from datetime import timedelta
from typing import Any

from torchft.process_group import ProcessGroupWrapper

from _ranklink_torch import BACKEND
from ranklink.torch import _errors
from ranklink.torch._groups import joining
from ranklink.torch._groups.other_backends import OtherBackends
from ranklink.torch._groups.process_group import ProcessGroup

__all__ = ["ProcessGroupRanklink"]


class ProcessGroupRanklink(ProcessGroupWrapper):  # type: ignore[misc]
    """Pass it to torchft's `Manager`. Each quorum forms a job of its own."""

    _pg: ProcessGroup | None

    def _create_pg(self, store: Any, rank: int, world_size: int) -> ProcessGroup:
        seconds = self._timeout.total_seconds()
        with _errors.translated:
            group, _ = joining.join(
                store, rank, world_size, seconds, label="torchft", spans_jobs=True
            )
        others = OtherBackends({"cpu": BACKEND})
        return ProcessGroup(group, seconds, store, others, has_first_release=False)

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._pg:
            self._pg.set_timeout(timeout)

    def shutdown(self) -> None:
        if self._pg:
            self._pg.shutdown()
        super().shutdown()

    def getBackendName(self) -> str:  # noqa: N802
        return f"torchft-{BACKEND}"
