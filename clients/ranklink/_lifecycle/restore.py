"""Attaching to a daemon that has restarted, and telling it what this rank holds."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from ranklink._async.steps import Steps, pause
from ranklink._base import faults
from ranklink._channels import drivers
from ranklink._channels.channel_table import ChannelTable
from ranklink._channels.end import End
from ranklink._config import labels
from ranklink._config.options import Options
from ranklink._daemon import connection
from ranklink._daemon.session import Session
from ranklink._state.job import Job
from ranklink._state.runtime import Runtime
from ranklink.errors import Cause, Error, PeerLost, Timeout, Unavailable
from ranklink.v1.job_pb2 import RestoreRequest, RestoreResponse

# Tries go on for as long as the group is open. Calls that wait for them have their own deadlines.
_TRY_SECONDS = 30.0
_FAILED_TRY_PAUSE = 1.0


@dataclass(eq=False, repr=False)
class Restorer:
    _options: Options
    _job: Job
    _runtime: Runtime
    _session: Session
    _channels: ChannelTable

    def start(self, on_restored: Callable[[], None]) -> None:
        if self._job.rank not in self._job.gone:
            self._runtime.background.start(self._restore(on_restored))

    def _restore(self, on_restored: Callable[[], None]) -> Steps[None]:
        while not self._session.is_attached:
            try:
                with suppress(connection.Disconnected, Timeout):
                    yield from self._try(time.monotonic() + _TRY_SECONDS)
                    on_restored()
            except Unavailable:
                yield from pause(_FAILED_TRY_PAUSE)
            except Error as refusal:
                # The rank has lost its lease. Its open channels still work, so they stay open.
                self._job.mark_gone(self._job.rank, refusal)
                break
        self._runtime.changes.announce()

    def _try(self, deadline: float) -> Steps[None]:
        run_dir = self._session.daemon.run_dir
        attach = drivers.advertise(self._options.drivers, labels.find())
        daemon = yield from connection.connect(run_dir, deadline, self._runtime.background, attach)
        try:
            daemon.show_page(self._runtime.worker.recorder)
            yield from daemon.call(self._request(), RestoreResponse, deadline)
        except BaseException:
            daemon.close()
            raise
        self._session.reattach(daemon)

    def _request(self) -> RestoreRequest:
        job, secret = self._job, self._options.secret
        request = RestoreRequest(lease=self._session.lease, rank=job.rank, secret=secret)
        with self._runtime.lock:
            request.roster.CopyFrom(job.roster)
            request.roster.decision.CopyFrom(job.decision)
            gone = dict(job.gone)
            for end in list(self._channels.ends()):
                # A channel that is no longer listed may have led to a rank's predecessor.
                if end.is_listed and (goodbye := self._goodbye_on(end)):
                    gone.setdefault(end.info.peer, goodbye)
                # A closed end may need a new connection to deliver its last bytes.
                is_delivering = end.info.heals and end.has_transport and end.is_listed
                if end.error and not (is_delivering and end.info.peer not in gone):
                    end.unlist()
                    self._channels.remove_if_finished(end)
                else:
                    request.channels.append(end.describe())
        for rank, error in gone.items():
            request.departures.add(rank=rank, fault=faults.to_wire(error))
        return request

    def _goodbye_on(self, end: End) -> Error | None:
        """A peer that left while the daemon was down could say so only on its channels."""
        peer = end.info.peer
        failure = end.native.failure() if end.is_open else None
        error = failure and self._job.error_of(failure, peer)
        has_left = isinstance(error, PeerLost) and (error.cause, error.ranks) == (
            Cause.LEFT,
            [peer],
        )
        return error if has_left else None
