"""Logs a failed job's diagnosis, once and on one node, so that it outlives the daemon's memory."""

from functools import partial

from ranklinkd.core.context import Context, Timer
from ranklinkd.core.diagnosis.diagnoser import Diagnoser
from ranklinkd.core.diagnosis.log_fields import log_fields
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.records.reports import Diagnosis
from ranklinkd.core.state.tables import Generation
from ranklinkd.core.work import Steps

# The survivors get this long to leave and say whom they blame, or to go on without the rank.
_GRACE_SECONDS = 2.0


class FailedJobs:
    def __init__(self, context: Context, jobs: Jobs, diagnoser: Diagnoser) -> None:
        self._context = context
        self._diagnoser = diagnoser
        self._due: dict[Generation, Timer] = {}
        jobs.gone_handlers.append(self._on_gone)

    def _on_gone(self, generation: Generation, rank: int) -> None:
        if (
            generation not in self._due
            and generation.has_failed(rank)
            and all(failure is not generation.logged_failure for failure in generation.failures())
            and generation.reporter == self._context.node
        ):
            examine = partial(self._examine, generation)
            self._due[generation] = self._context.after(_GRACE_SECONDS, examine)
        if generation in self._due and len(generation.gone) == generation.size:
            self._examine(generation)

    def _examine(self, generation: Generation) -> None:
        self._context.stop(self._due.pop(generation))
        if first := next(generation.failures(), None):
            generation.logged_failure = first
            self._diagnoser.examine(generation, partial(self._log, generation, str(first)))

    def _log(self, generation: Generation, reason: str, diagnosis: Diagnosis) -> Steps[None]:
        fields = log_fields(generation, diagnosis.culprits, diagnosis)
        self._context.log("warning", "job failed", reason=reason, **fields)
        yield
