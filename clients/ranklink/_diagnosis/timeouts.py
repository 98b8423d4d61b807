"""Asks the daemons which rank is to blame for a time-out."""

import time
from dataclasses import dataclass
from itertools import islice

from ranklink._async.steps import Steps
from ranklink._daemon.connection import Disconnected, daemon_down
from ranklink._daemon.session import Session
from ranklink._diagnosis.page import MAX_PEERS
from ranklink._state.job import Job
from ranklink.errors import Cause, Error, Timeout
from ranklink.v1.diagnosis_pb2 import Wait
from ranklink.v1.node_pb2 import DiagnoseRequest, DiagnoseResponse

# A shorter time-out is a poll, and not worth a question to every node.
_MIN_EXPLAINED_SECONDS = 0.1
_DIAGNOSE_SECONDS = 1.2
_ANSWER_GRACE = 0.3


def diagnose(session: Session, wait: Wait, seconds: float) -> Steps[DiagnoseResponse | None]:
    """None if the daemon does not answer. This does not wait for the daemon to come back."""
    if not session.is_attached:
        return None
    request = DiagnoseRequest(lease=session.lease, wait=wait)
    deadline = time.monotonic() + seconds
    try:
        return (yield from session.daemon.call(request, DiagnoseResponse, deadline, _ANSWER_GRACE))
    except (Error, Disconnected):
        return None


@dataclass(eq=False, repr=False)
class Timeouts:
    _job: Job
    _session: Session

    def explain(self, wait: Wait, since: float) -> Steps[Error]:
        """The error for a wait that began at `since` and has reached its deadline."""
        wait.seconds = time.monotonic() - since
        if wait.seconds < _MIN_EXPLAINED_SECONDS:
            return self._blame_peers(wait, Cause.NOT_CALLING, "has not made the matching call yet")
        diagnosis = yield from diagnose(self._session, wait, _DIAGNOSE_SECONDS)
        if diagnosis is None:
            run_dir = self._session.daemon.run_dir
            down = daemon_down(run_dir, "is not answering, so it cannot say why")
            return self._blame_peers(wait, Cause.DAEMON_DOWN, f"has not answered, and {down}")
        if diagnosis.HasField("fault"):
            return Error.from_fault(diagnosis.fault)
        return self._blame_peers(wait, Cause.NOT_CALLING, "has not made the matching call")

    def _blame_peers(self, wait: Wait, cause: Cause, problem: str) -> Error:
        job = self._job
        others = (rank for rank in range(job.size) if rank != job.rank and rank not in job.gone)
        ranks = list(wait.peers or islice(others, MAX_PEERS))
        if not ranks:
            return Timeout("there is no other rank to hear from", cause=cause)
        error = job.blame(Timeout, cause, ranks[0], problem)
        error.ranks = ranks
        return error
