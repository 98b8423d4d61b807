"""A rank's attachment to its daemon, which outlasts the daemon's restarts."""

import math
import time
from collections.abc import Callable
from functools import partial

from google.protobuf.message import Message

from ranklink._async.steps import Steps, pause
from ranklink._daemon.connection import Daemon, Disconnected, Response, daemon_down
from ranklink._native import Descriptor
from ranklink._state.job import Job
from ranklink._state.runtime import Runtime
from ranklink.v1.attach_pb2 import FromRank, ToRank

OnPacket = Callable[[ToRank, list[Descriptor]], None]

# A call may see the daemon end before the attach socket does.
_RETRY_PAUSE = 0.1
_FULL_SOCKET_PAUSE = 0.01


class Session:
    def __init__(self, job: Job, runtime: Runtime, daemon: Daemon, lease: str) -> None:
        self._job = job
        self._runtime = runtime
        self.lease = lease
        self.daemon = daemon
        self.is_attached = True
        """False from a daemon's end until the next daemon has restored this rank's lease."""
        self._is_reading = False

    def listen(self, on_packet: OnPacket, on_disconnect: Callable[[], None]) -> None:
        """Reads the attach socket until it closes. Call it on the background thread."""
        loop = self._runtime.background.loop
        loop.add_reader(self.daemon.socket.fileno(), self._read, on_packet, on_disconnect)

    def _read(self, on_packet: OnPacket, on_disconnect: Callable[[], None]) -> None:
        self._is_reading = True
        try:
            while received := self.daemon.receive():
                with self._runtime.lock:
                    on_packet(*received)
        except Disconnected:
            self._runtime.background.loop.remove_reader(self.daemon.socket.fileno())
            self.is_attached = False
            on_disconnect()
        finally:
            self._is_reading = False
            self._runtime.changes.announce()

    def is_caught_up(self) -> bool:
        """Whether every packet that the daemon has sent has been handled."""
        return not (self.is_attached and self.daemon.has_packets()) and not self._is_reading

    def reattach(self, daemon: Daemon) -> None:
        old, self.daemon = self.daemon, daemon
        self.is_attached = True
        old.close()

    def call(self, request: Message, answer: type[Response], deadline: float) -> Steps[Response]:
        """Repeats the call if the daemon restarts. Every RPC is safe to repeat."""
        runtime = self._runtime
        while (yield from runtime.changes.until(self._is_settled, deadline)):
            daemon = self.daemon
            if not self.is_attached or runtime.background.is_stopped:
                runtime.check("a call to the daemon")
                expulsion = self._job.gone[self._job.rank]
                raise expulsion.reworded(str(expulsion))
            try:
                return (yield from daemon.call(request, answer, deadline))
            except Disconnected:
                pause_ends = min(deadline, time.monotonic() + _RETRY_PAUSE)
                yield from runtime.changes.until(partial(self._has_replaced, daemon), pause_ends)
            if time.monotonic() >= deadline:
                break
        problem = "has stopped, and is not back; open channels still work"
        raise daemon_down(self.daemon.run_dir, problem)

    def _has_replaced(self, daemon: Daemon) -> bool:
        return self.daemon is not daemon

    def _is_settled(self) -> bool:
        """Whether the rank is attached, or never will be again."""
        job = self._job
        return self.is_attached or self._runtime.background.is_stopped or job.rank in job.gone

    def tell(self, packet: FromRank) -> None:
        """Never waits. If the socket is full or the daemon is down, the packet is sent later."""
        if not (self.is_attached and self.daemon.tell(packet)):
            self._runtime.background.start(self._tell_later(packet))

    def _tell_later(self, packet: FromRank) -> Steps[None]:
        while self._job.rank not in self._job.gone:
            yield from pause(_FULL_SOCKET_PAUSE)
            yield from self._runtime.changes.until(lambda: self.is_attached, math.inf)
            if self.daemon.tell(packet):
                return
