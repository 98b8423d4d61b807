"""One rank's membership of a job: what it holds, and its calls to the daemon."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from ranklink import _native
from ranklink._async.background import Background
from ranklink._async.steps import Changes, Signal, Steps, poll
from ranklink._base import checks, faults
from ranklink._channels.end import End, Registration
from ranklink._channels.table import Ends
from ranklink._config.options import Options
from ranklink._daemon.connection import Daemon, Disconnected, Response, daemon_down
from ranklink._diagnosis.page import Waits
from ranklink.errors import Cause, Error, Mismatch, PeerLost, StaleHandle, Timeout, Unavailable
from ranklink.v1.channel_pb2 import ChannelSpec
from ranklink.v1.job_pb2 import JoinResponse

if TYPE_CHECKING:
    from ranklink._ops.communicator import Communicator

# How long a channel that has ended waits for its goodbye to be delivered.
_LINGER = 5.0
# gRPC may hear of a daemon's end before the attach socket does.
_RETRY_PAUSE = 0.1


class Member:
    def __init__(
        self, options: Options, daemon: Daemon, background: Background, joined: JoinResponse
    ) -> None:
        self.options = options
        self.lease = joined.lease
        self.roster = joined.roster
        self.name = options.job
        self.rank = options.rank
        self.size = len(joined.roster.members)
        self.worker = _native.Worker(self.rank)
        self.recorder = self.worker.recorder
        self.waits = Waits(self.recorder)

        self.daemon = daemon
        self.is_attached = True
        """False from the daemon's end until its successor knows all that this rank holds."""
        self.is_reading = False

        self.lock = threading.RLock()
        self.changes = Changes()
        self.ends = Ends()
        self.lanes: dict[int, End] = {}
        self.lanes_wanted: set[int] = set()
        self.untold_closes: Counter[int] = Counter()
        """For a peer with no lane yet, how many subgroups it has yet to hear are closed."""
        self.regions: dict[str, Registration] = {}
        self.gone: dict[int, Error] = {}
        self.groups: dict[int, Communicator] = {}
        """By the id of the native group."""
        self.watched: dict[int, Signal] = {}
        self.asking: Counter[object] = Counter()
        """The channels that calls in flight are asking for."""
        self.offers: dict[object, list[ChannelSpec]] = {}
        """Those of them that were asked for with regions."""
        self.is_closed = False
        self.farewell = b""
        """The fault that this rank's channels were closed with when it left."""
        self._spent: list[End] = []
        self._fatal: Error | None = None
        self._latest: tuple[Error, int] | None = None
        self._overdue: tuple[object, Error] | None = None
        self.background = background

    def check(self, operation: str) -> None:
        self.worker.check()
        if self.is_closed:
            raise StaleHandle(f"{operation}: the group is closed")

    def setup_deadline(self, operation: str, timeout: float | None) -> float:
        return checks.deadline(operation, timeout, self.options.setup_timeout)

    def blame(self, kind: type[Error], cause: str, rank: int, deed: str) -> Error:
        return faults.blame(kind, cause, self.roster, rank, deed)

    def unpack(self, failure: tuple[_native.Code, bytes], peer: int) -> Error:
        return faults.unpack(*failure, self.roster, self.rank, peer)

    def failed(self, error: Error, *, in_subgroup: bool = False) -> Error:
        """Notes a call's error, for the peers to hear if this rank leaves because of it.

        Returns the error to raise: after a cascade of deaths, that leads with the first.
        """
        if _is_death(error):
            first = next(filter(_is_death, self.gone.copy().values()), error)
            if first.ranks[:1] != error.ranks[:1]:
                ranks = list(dict.fromkeys(first.ranks + error.ranks))
                details = error.details | {"reason": str(first)}
                error = first.reworded(f"{error}; before that, {first}", **details)
                error.ranks = ranks
        if _is_death(error) or (isinstance(error, Mismatch) and not in_subgroup):
            self._fatal = self._fatal or error
        if isinstance(error, Mismatch | PeerLost | Timeout | Unavailable):
            self._latest = error, self.recorder.operations
        return error

    def timed_out(self, awaited: object, error: Error) -> Error:
        """Notes the error of a wait that can be repeated with no new operation, and returns it."""
        self._overdue = awaited, error
        return error

    def arrived(self, awaited: object) -> None:
        """A time-out that came before is then no reason for anything."""
        self.waits.forget_lapsed()
        overdue, latest = self._overdue, self._latest
        if overdue and latest and overdue == (awaited, latest[0]):
            self._latest = self._overdue = None

    def first_cause(self) -> Error | None:
        """An error that a rank can retry counts only if it has done nothing since."""
        if self._latest and self._latest[1] == self.recorder.operations:
            return self._fatal or self._latest[0]
        return self._fatal

    @contextmanager
    def recording(
        self, deed: _native.OperationKind, peer: int = -1, tag: int = 0
    ) -> Iterator[None]:
        number, succeeded = self.recorder.begin(deed, peer, tag), False
        try:
            yield
            succeeded = True
        finally:
            self.recorder.end(number, succeeded)

    def call(self, request: Message, answer: type[Response], deadline: float) -> Steps[Response]:
        """Repeats the call if the daemon restarts. Every command is safe to repeat."""
        while (yield from self.changes.until(self._can_call, deadline)):
            daemon = self.daemon
            if not self.is_attached or self.background.is_stopped:
                self.check("a call to the daemon")
                raise self.gone[self.rank].reworded(str(self.gone[self.rank]))
            try:
                return (yield from daemon.call(request, answer, deadline))
            except Disconnected:
                pause_ends = min(deadline, time.monotonic() + _RETRY_PAUSE)
                yield from self.changes.until(partial(self._has_replaced, daemon), pause_ends)
            if time.monotonic() >= deadline:
                break
        raise daemon_down(
            self.daemon.place, "has stopped, and is not back; open channels still work"
        )

    def _has_replaced(self, daemon: Daemon) -> bool:
        return self.daemon is not daemon

    def _can_call(self) -> bool:
        return self.is_attached or self.background.is_stopped or self.rank in self.gone

    def command(
        self, operation: str, request: Message, answer: type[Response], deadline: float
    ) -> Steps[Response]:
        """A call that the user waits for."""
        started = time.monotonic()
        try:
            return (yield from self.call(request, answer, deadline))
        except Error as error:
            self.check(operation)
            raise self.in_context(error, operation, started) from None

    def in_context(self, error: Error, operation: str, started: float) -> Error:
        prefix = "" if str(error).startswith(f"{operation}: ") else f"{operation}: "
        return self.failed(
            error.reworded(
                f"{prefix}{error}",
                job=self.name,
                group=self.name,
                rank=self.rank,
                operation=operation,
                waited=time.monotonic() - started,
            )
        )

    def is_caught_up(self) -> bool:
        """Whether every packet that the daemon has sent has been acted on."""
        return not (self.is_attached and self.daemon.has_packets()) and not self.is_reading

    def natives(self) -> list[_native.Channel]:
        """Every channel that may have transfers, the lanes that are not connected yet included."""
        with self.lock:
            lanes = map(self.worker.default_channel, self.lanes_wanted)
            return [*lanes, *(end.native for end in self.ends.values() if end.is_open)]

    def close_after_reading(self, end: End, error: Error) -> None:
        end.native.close_after_reading(faults.pack(error))
        self.background.start(self.release(end, time.monotonic() + _LINGER))

    def release(self, end: End, deadline: float) -> Steps[None]:
        """Frees an end that is closed, unless its peer is frozen in the middle of a copy."""
        released = yield from poll(lambda: end.native.release(impatient=False), deadline)
        if released or end.native.release(impatient=True):
            with self.lock:
                end.forget_all()
                self.discard(end)

    def discard(self, end: End | None = None) -> None:
        """Forgets an end once it is released and unlisted, and no create in flight may name it."""
        with self.lock:
            if end and not end.is_listed and (end.is_released or not end.is_open):
                self._spent.append(end)
            while self._spent and not self.asking:
                spent = self._spent.pop()
                if spent.is_released or not spent.is_open:
                    spent.forget_all()
                    self.ends.discard(spent.info.id)


def _is_death(error: Error) -> bool:
    return isinstance(error, PeerLost) and error.cause in (Cause.DIED, Cause.NODE_LOST)
