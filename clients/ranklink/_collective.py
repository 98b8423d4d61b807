"""A collective that runs in the background, where it keeps its own deadline."""

import math
import time

from ranklink import _checks, _explain
from ranklink._member import Member
from ranklink._steps import Steps, until_set
from ranklink.v1.diagnosis_pb2 import Wait


class Collective:
    def __init__(self, member: Member, wait: Wait, steps: Steps[None]) -> None:
        self._member = member
        self._wait = wait
        self._started = time.monotonic()
        with member.lock:
            member.collectives_running += 1
        self._job = member.background.start(self._counted(steps))

    def _counted(self, steps: Steps[None]) -> Steps[None]:
        try:
            yield from steps
        finally:
            with self._member.lock:
                self._member.collectives_running -= 1

    def done(self) -> bool:
        return self._job.finished.is_set

    def join(self, timeout: float | None) -> Steps[None]:
        self._member.worker.check()
        deadline = _checks.deadline("wait", timeout, math.inf)
        if not (yield from until_set(self._job.finished, deadline)):
            error = yield from _explain.timeout(self._member, self._wait, self._started)
            if not self.done():
                raise self._member.in_context(error, self._wait.operation, self._started)
        return self._job.result()
