"""One rank's membership of a job: what it holds, kept in step with what the daemon says."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

from ranklink import _checks, _faults, _native
from ranklink._background import Background
from ranklink._daemon import Daemon, Disconnected, Response, daemon_down
from ranklink._end import End, Registration
from ranklink._options import Options
from ranklink._steps import Changes, Signal, Steps, poll
from ranklink.errors import Cause, Error, Mismatch, PeerLost, StaleHandle, Timeout, Unavailable
from ranklink.v1.attach_pb2 import FromRank, PathNote, ToRank
from ranklink.v1.job_pb2 import JoinResponse
from ranklink.v1.types_pb2 import Channel

E = TypeVar("E", bound=Error)

# How long a channel that has ended waits for its goodbye to be delivered.
_LINGER = 5.0


class Member:
    def __init__(self, options: Options, daemon: Daemon, joined: JoinResponse) -> None:
        self.options = options
        self.daemon = daemon
        self.lease = joined.lease
        self.roster = joined.roster
        self.name = options.job
        self.rank = options.rank
        self.size = len(joined.roster.members)
        self.worker = _native.Worker(self.rank, self.size)
        self.group: object = None
        """The handle that init() returned."""

        self.lock = threading.RLock()
        self.changes = Changes()
        self.ends: dict[str, End] = {}
        self.lanes: dict[int, End] = {}
        self.lanes_wanted: set[int] = set()
        self.regions: dict[str, Registration] = {}
        self.gone: dict[int, Error] = {}
        self.on_death: list[Callable[[Error], object]] = []
        self.watched: dict[int, Signal] = {}
        self.creating = 0
        """How many calls may yet claim an end that has arrived."""
        self.is_closed = False
        self.farewell = b""
        """The fault that this rank's channels were closed with when it left."""
        self.is_attached = True
        self._is_reading = False
        self._fatal: Error | None = None
        self._latest: tuple[Error, int] | None = None

        self.background = Background()
        self.background.call(self._listen)

    def check(self, operation: str) -> None:
        self.worker.check()
        if self.is_closed:
            raise StaleHandle(f"{operation}: the group is closed")

    def setup_deadline(self, operation: str, timeout: float | None) -> float:
        return _checks.deadline(operation, timeout, self.options.setup_timeout)

    def blame(self, kind: type[Error], cause: str, rank: int, deed: str) -> Error:
        return _faults.blame(kind, cause, self.roster, rank, deed)

    def failed(self, error: E) -> E:
        """Notes a call's error, for the peers to hear if this rank leaves because of it."""
        if isinstance(error, Mismatch | PeerLost) and error.cause != Cause.LEFT:
            self._fatal = self._fatal or error
        if isinstance(error, Mismatch | PeerLost | Timeout | Unavailable):
            self._latest = error, self.worker.operations
        return error

    def first_cause(self) -> Error | None:
        """An error that a rank can retry counts only if it has done nothing since."""
        if self._latest and self._latest[1] == self.worker.operations:
            return self._fatal or self._latest[0]
        return self._fatal

    def call(
        self,
        request: Message,
        answer: type[Response],
        deadline: float,
    ) -> Steps[Response]:
        try:
            return (yield from self.daemon.call(request, answer, deadline))
        except Disconnected:
            yield from self.changes.until(lambda: self.is_closed, deadline)
        self.check("a call to the daemon")
        raise daemon_down(self.daemon.place, "has stopped; open channels still work")

    def command(
        self,
        operation: str,
        request: Message,
        answer: type[Response],
        deadline: float,
    ) -> Steps[Response]:
        """A call that the user waits for."""
        try:
            response = yield from self.call(request, answer, deadline)
        except Error as error:
            prefix = "" if str(error).startswith(f"{operation}: ") else f"{operation}: "
            details = {"job": self.name, "rank": self.rank, "operation": operation}
            raise self.failed(error.reworded(f"{prefix}{error}", **details)) from None
        self._latest = None
        return response

    def is_caught_up(self) -> bool:
        """Whether every packet that the daemon has sent has been acted on."""
        return not (self.is_attached and self.daemon.has_packets()) and not self._is_reading

    def natives(self) -> list[_native.Channel]:
        """Every channel that may have transfers, the lanes that are not connected yet included."""
        with self.lock:
            lanes = map(self.worker.lane, self.lanes_wanted)
            return [*lanes, *(end.native for end in self.ends.values())]

    def open(self, end: End) -> None:
        """Raises an Error if the descriptors are of no use."""
        end.open()
        if end.error:
            self._close(end, end.error)

    def release(self, end: End, deadline: float) -> Steps[bool]:
        """Frees an end that is closed. False if its peer is frozen in the middle of a copy."""
        released = yield from poll(lambda: end.native.release(impatient=False), deadline)
        if released or end.native.release(impatient=True):
            with self.lock:
                end.forget_all()
                self.ends.pop(end.info.id, None)
            return True
        return False

    def drop_unclaimed(self) -> None:
        """Forgets ends that came and went for calls that failed."""
        with self.lock:
            if not self.creating:
                for end in [e for e in self.ends.values() if e.error and not e.is_open]:
                    self.ends.pop(end.info.id).forget_all()

    # What follows runs on the background thread.

    def _listen(self) -> None:
        self.background.loop.add_reader(self.daemon.socket.fileno(), self._read_packets)
        self.background.loop.add_reader(self.worker.fileno(), self._read_mailbox)

    def _read_mailbox(self) -> None:
        for number, note in self.worker.collect():
            if signal := self.watched.pop(number, None):
                signal.set()
            elif note:
                with self.lock:
                    ends = [end for end in self.ends.values() if end.native.id == number]
                for end in ends:
                    end.info.note = note
                    self.daemon.tell(
                        FromRank(path_note=PathNote(channel_id=end.info.id, note=note))
                    )

    def _read_packets(self) -> None:
        self._is_reading = True
        try:
            while received := self.daemon.receive():
                with self.lock:
                    self._on_packet(*received)
        except Disconnected:
            self.background.loop.remove_reader(self.daemon.socket.fileno())
            self.is_attached = False
        finally:
            self._is_reading = False
            self.changes.announce()

    def _on_packet(self, packet: ToRank, descriptors: list[_native.Descriptor]) -> None:
        match packet.WhichOneof("kind"):
            case "channel_ready":
                self._on_ready(packet.channel_ready.channel, descriptors)
            case "memory_changed":
                if end := self.ends.get(packet.memory_changed.channel_id):
                    end.follow(packet.memory_changed)
            case "channel_closed":
                if end := self.ends.get(packet.channel_closed.channel_id):
                    self._on_closed(end, Error.from_fault(packet.channel_closed.fault))
            case "rank_gone":
                self._on_gone(packet.rank_gone.rank, Error.from_fault(packet.rank_gone.fault))

    def _on_ready(self, info: Channel, descriptors: list[_native.Descriptor]) -> None:
        if not info.automatic:
            native = self.worker.make_channel(info.peer, threaded=info.engine == "cpu_ts")
            self.ends[info.id] = End(info, native, descriptors)
        elif info.peer not in self.lanes:
            end = End(info, self.worker.lane(info.peer), descriptors)
            self.ends[info.id] = self.lanes[info.peer] = end
            try:
                end.open()
            except Error as error:
                end.native.close(_faults.pack(error))

    def _on_closed(self, end: End, error: Error) -> None:
        if end.error:
            return
        end.error = error
        if end.is_open:
            self._close(end, error)
        else:
            self.drop_unclaimed()

    def _close(self, end: End, error: Error) -> None:
        end.native.close_after_reading(_faults.pack(error))
        self.background.start(self.release(end, time.monotonic() + _LINGER))

    def _on_gone(self, rank: int, error: Error) -> None:
        if self.is_closed or rank in self.gone:
            return
        self.gone[rank] = error
        fault = _faults.pack(error)
        for end in list(self.ends.values()):
            if rank in (end.info.peer, self.rank):
                self._on_closed(end, error)
        if rank == self.rank:
            self.worker.close_lanes(fault)
            return
        self.worker.lane(rank).close_after_reading(fault)
        if error.cause != Cause.LEFT or len(self.gone) == self.size - 1:
            self.worker.fail_any_source(fault)
        if error.cause != Cause.LEFT:
            for callback in self.on_death:
                callback(error)
