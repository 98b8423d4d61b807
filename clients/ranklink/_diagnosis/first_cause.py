"""Remembers a rank's failed calls, so that it can pass on the first cause when it leaves."""

import time

from ranklink._diagnosis.page import Page
from ranklink._state.job import Job
from ranklink.errors import Cause, Error, Mismatch, PeerLost, StaleHandle, Timeout, Unavailable


class FailedCalls:
    def __init__(self, job: Job, page: Page) -> None:
        self._job = job
        self._page = page
        self._fatal: Error | None = None
        self._latest: tuple[Error, int] | None = None
        """The last error, and how many operations the rank had begun by then."""
        self._overdue: tuple[object, Error] | None = None

    def record(self, error: Error, *, in_subgroup: bool = False) -> Error:
        """Returns the error to raise. If several ranks have died, it names the first one first."""
        job = self._job
        own = job.gone.get(job.rank, error)
        if (own.cause, own.ranks) == (Cause.EXCLUDED, [job.rank]):
            text = str(error) if "excluded" in str(error) else f"{error}; {own}"
            error = StaleHandle(text, ranks=own.ranks, details=error.details)
        if _is_death(error):
            first = next(filter(_is_death, job.departures()), error)
            if first.ranks[:1] != error.ranks[:1]:
                ranks = list(dict.fromkeys(first.ranks + error.ranks))
                details = error.details | {"reason": str(first)}
                error = first.reworded(f"{error}; before that, {first}", **details)
                error.ranks = ranks
        if _is_death(error) or (isinstance(error, Mismatch) and not in_subgroup):
            self._fatal = self._fatal or error
        if isinstance(error, Mismatch | PeerLost | Timeout | Unavailable):
            self._latest = error, self._page.recorder.operations
        return self._renumbered(error)

    def _renumbered(self, error: Error) -> Error:
        """After a shrink, `ranks` is in the group's numbers, as `exclude` is. The text is not."""
        ranks = self._job.group_ranks
        numbers = [ranks.index(rank) for rank in error.ranks if rank in ranks]
        if numbers == error.ranks:
            return error
        first, note = error.ranks[0], ""
        if first in ranks and first != numbers[0]:
            note = f" (the job's rank {first} is now rank {numbers[0]} of the group)"
        renumbered = error.reworded(f"{error}{note}", job_ranks=error.ranks)
        renumbered.ranks = numbers
        return renumbered

    def clear(self) -> None:
        """The job has a new group, so earlier failures are not why this rank leaves."""
        self._fatal = self._latest = self._overdue = None

    def record_setup(self, error: Error, operation: str, started: float) -> Error:
        """As `record`, for a call that is no transfer. It adds the call's name and details."""
        prefix = "" if str(error).startswith(f"{operation}: ") else f"{operation}: "
        return self.record(
            error.reworded(
                f"{prefix}{error}",
                job=self._job.name,
                group=self._job.name,
                rank=self._job.rank,
                operation=operation,
                waited=time.monotonic() - started,
            )
        )

    def mark_overdue(self, awaited: object, error: Error) -> Error:
        """Notes that the error just recorded is a time-out of a wait that may yet succeed."""
        self._overdue = (awaited, self._latest[0]) if self._latest else None
        return error

    def mark_arrived(self, awaited: object) -> None:
        """The wait has succeeded after all, so its time-out is not passed on."""
        self._page.forget_lapsed()
        overdue, latest = self._overdue, self._latest
        if overdue and latest and overdue == (awaited, latest[0]):
            self._latest = self._overdue = None

    def first_cause(self) -> Error | None:
        """An error that allows a retry counts only if the rank has begun no operation since."""
        if self._latest and self._latest[1] == self._page.recorder.operations:
            return self._fatal or self._latest[0]
        return self._fatal


def _is_death(error: Error) -> bool:
    return isinstance(error, PeerLost) and error.cause in (Cause.DIED, Cause.NODE_LOST)
