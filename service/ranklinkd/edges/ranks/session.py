"""One connection to the attach socket: the process, and the packets waiting to be sent to it."""

import array
import asyncio
import errno
import fcntl
import socket
import struct
import termios
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from google.protobuf.message import DecodeError

from ranklink.v1.attach_pb2 import FromRank, ToRank
from ranklinkd.core.records.values import Caller
from ranklinkd.core.work import Steps
from ranklinkd.edges.channels.descriptors import Descriptors
from ranklinkd.edges.host import processes
from ranklinkd.edges.ranks.liveness import ExitWatch
from ranklinkd.edges.ranks.page import Page
from ranklinkd.edges.runtime.scheduler import Scheduler

MAX_PACKET_BYTES = 65536

_CREDENTIALS = struct.Struct("iII")
# Enough for the largest batch of channels. A rank further behind than this has stopped reading.
_MAX_QUEUED = 1 << 18
# About how many packets fit in a socket's buffer.
_MAX_IN_FLIGHT = 512
# The kernel counts unread packets only in bytes, and charges at least this for each.
_MIN_CHARGE = 512
_BYTES_PER_TURN = 8 << 10
_IN_FLIGHT_PAUSE = 0.01


def credentials(connection: socket.socket) -> tuple[int, int]:
    """The pid and uid of whoever connected."""
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(packed)
    return pid, uid


@dataclass(slots=True)
class _Notice:
    packet: bytes
    """The notice's next packet. The descriptors go with the first."""
    descriptors: Descriptors
    rest: Iterator[bytes]
    cost: int


class Session:
    """A session ends when its socket closes or its process exits.

    The socket alone is not enough, since a forked child may keep it open.
    """

    def __init__(
        self,
        number: int,
        connection: socket.socket,
        scheduler: Scheduler,
        unsent_by_user: Counter[int],
        on_packet: Callable[["Session", FromRank], None],
        on_end: Callable[["Session"], None],
    ) -> None:
        """Raises OSError, and then the connection is still the caller's."""
        self._loop = asyncio.get_running_loop()
        self._connection = connection
        self._on_packet = on_packet
        self._on_end = on_end
        self._scheduler = scheduler
        self._queue: deque[_Notice] = deque()
        self._unsent_by_user = unsent_by_user
        self.unsent_bytes = 0
        self._is_open = True
        self._queued = 0
        self._sent: deque[int] = deque(maxlen=_MAX_IN_FLIGHT)
        """How many descriptors went with each of the latest packets, the newest first."""
        self.end_reason = "has died"
        """What the rank's peers are told when the session ends. It follows "rank N"."""
        pid, uid = credentials(connection)
        self.caller = Caller(number, uid, pid, processes.start_time(pid))
        self.page = Page()
        self.token = ""
        # The pid is 0 for a process that this PID namespace cannot see.
        self._exit_watch = ExitWatch(pid, self.close) if pid else None
        self._loop.add_reader(connection.fileno(), self._on_readable)

    def backlog(self) -> int:
        """How many descriptors the rank has yet to receive. They count against the daemon."""
        (charged,) = struct.unpack("i", fcntl.ioctl(self._connection, termios.TIOCOUTQ, bytes(4)))
        return self._queued + sum(islice(self._sent, charged // _MIN_CHARGE))

    def cut_off(self, setting: str) -> None:
        self.end_reason = (
            f"was cut off: it has stopped reading its attach socket, and is past {setting}"
        )
        self.close()

    def _on_readable(self) -> None:
        reading = self._scheduler.start(self.caller.uid, self, self._read())
        if reading.done():
            reading.result()
        elif self._is_open:
            # Otherwise the loop would report the socket in every turn until the read runs.
            self._loop.remove_reader(self._connection.fileno())
            reading.add_done_callback(self._on_read)

    def _on_read(self, reading: asyncio.Future[None]) -> None:
        reading.result()
        if self._is_open:
            self._loop.add_reader(self._connection.fileno(), self._on_readable)

    def _read(self) -> Steps[None]:
        while self._is_open and self._take_packet():
            yield

    def _take_packet(self) -> bool:
        """Handles one packet. Returns False if none is waiting."""
        try:
            packet = self._receive()
        except BlockingIOError:
            return False
        except DecodeError:
            packet = FromRank()
        except OSError:
            packet = None
        if packet is None:
            self.close()
        else:
            self._on_packet(self, packet)
        return True

    def _receive(self) -> FromRank | None:
        data, numbers, _, _ = socket.recv_fds(self._connection, MAX_PACKET_BYTES, 1)
        with closing(Descriptors(*numbers)):
            packet = FromRank.FromString(data) if data else None
            if packet and packet.HasField("page") and numbers:
                self.page.take(numbers[0])
        return packet

    def send(self, packet: ToRank) -> None:
        self.enqueue(iter([packet.SerializeToString()]), 0, Descriptors())

    def enqueue(self, packets: Iterator[bytes], cost: int, descriptors: Descriptors) -> None:
        """`cost` is the memory that the packets take until the last has been sent."""
        if not self._is_open:
            descriptors.close()
            return
        self._queue.append(_Notice(next(packets), descriptors, packets, cost))
        self._queued += len(descriptors.numbers)
        self._count_unsent(cost)
        if len(self._queue) > _MAX_QUEUED:
            self.cut_off(f"the limit of {_MAX_QUEUED} packets")
        elif len(self._queue) == 1:
            self._write()

    def _count_unsent(self, nbytes: int) -> None:
        self.unsent_bytes += nbytes
        self._unsent_by_user[self.caller.uid] += nbytes

    def _on_writable(self) -> None:
        self._loop.remove_writer(self._connection.fileno())
        self._write()

    def _write(self) -> None:
        if not self._is_open:
            return
        room = _BYTES_PER_TURN
        while self._queue:
            if room <= 0:
                self._loop.add_writer(self._connection.fileno(), self._on_writable)
                return
            notice = self._queue[0]
            numbers = array.array("i", notice.descriptors.numbers)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)] if numbers else []
            try:
                self._connection.sendmsg([notice.packet], rights)
            except BlockingIOError:
                self._loop.add_writer(self._connection.fileno(), self._on_writable)
                return
            except OSError as error:
                # Descriptors that ranks have yet to read count against the sender's limit.
                if error.errno == errno.ETOOMANYREFS:
                    self._loop.call_later(_IN_FLIGHT_PAUSE, self._write)
                else:
                    self.close()
                return
            self._queued -= len(numbers)
            self._sent.appendleft(len(numbers))
            notice.descriptors.close()
            room -= len(notice.packet) + _MIN_CHARGE
            notice.packet = next(notice.rest, b"")
            if not notice.packet:
                self._count_unsent(-self._queue.popleft().cost)

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self._loop.remove_reader(self._connection.fileno())
        self._loop.remove_writer(self._connection.fileno())
        self._connection.close()
        if self._exit_watch:
            self._exit_watch.cancel()
        while self._queue:
            self._queue.pop().descriptors.close()
        self._count_unsent(-self.unsent_bytes)
        self._on_end(self)
        self.page.close()
