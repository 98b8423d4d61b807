"""One connection to the attach socket: a process, and the packets on their way to it."""

import array
import asyncio
import errno
import fcntl
import os
import socket
import struct
import termios
from collections import deque
from collections.abc import Callable
from contextlib import closing
from itertools import islice

from google.protobuf.message import DecodeError

from ranklink.v1.attach_pb2 import FromRank, ToRank
from ranklinkd.core.values import Caller
from ranklinkd.edges import proc
from ranklinkd.edges.descriptors import Descriptors
from ranklinkd.edges.page import Page

LARGEST_PACKET = 65536

_CREDENTIALS = struct.Struct("iII")
# Enough for the largest batch of channels. A rank further behind than this has stopped reading.
_MOST_QUEUED = 1 << 18
# About what a socket's buffer takes.
_MOST_IN_FLIGHT = 512
# The kernel counts unread packets only in bytes, and charges at least this for each.
_LEAST_CHARGE = 512
_PACKETS_PER_TURN = 64
_IN_FLIGHT_PAUSE = 0.01


def credentials(connection: socket.socket) -> tuple[int, int]:
    """The pid and uid of whoever connected."""
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(packed)
    return pid, uid


class Session:
    """It ends when the socket closes or the process does: a forked child may keep the socket."""

    def __init__(
        self,
        number: int,
        connection: socket.socket,
        on_packet: Callable[["Session", FromRank], None],
        on_end: Callable[["Session"], None],
    ) -> None:
        """Raises OSError, and then the connection is still the caller's."""
        self._loop = asyncio.get_running_loop()
        self._connection = connection
        self._on_packet = on_packet
        self._on_end = on_end
        self._queue: deque[tuple[bytes, Descriptors]] = deque()
        self._is_open = True
        self._queued = 0
        self._sent: deque[int] = deque(maxlen=_MOST_IN_FLIGHT)
        """How many descriptors went with each of the latest packets, the newest first."""
        self.deed = "has died"
        """What to tell the rank's peers when the session ends."""
        pid, uid = credentials(connection)
        self.caller = Caller(number, uid, pid, proc.start_time(pid))
        self.page = Page()
        self.token = ""
        # The pid is 0 for a process that this PID namespace cannot see.
        self._process = os.pidfd_open(pid) if pid else None
        if self._process is not None:
            self._loop.add_reader(self._process, self.close)
        self._loop.add_reader(connection.fileno(), self._read)

    def backlog(self) -> int:
        """The descriptors that the rank has yet to take, all of which count against the daemon."""
        (charged,) = struct.unpack("i", fcntl.ioctl(self._connection, termios.TIOCOUTQ, bytes(4)))
        return self._queued + sum(islice(self._sent, charged // _LEAST_CHARGE))

    def drop(self, setting: str) -> None:
        self.deed = f"was cut off: it has stopped reading its attach socket, and is past {setting}"
        self.close()

    def _read(self) -> None:
        for _ in range(_PACKETS_PER_TURN):
            try:
                packet = self._receive()
            except BlockingIOError:
                return
            except DecodeError:
                packet = FromRank()
            except OSError:
                packet = None
            if packet is None:
                self.close()
            else:
                self._on_packet(self, packet)
            if not self._is_open:
                return

    def _receive(self) -> FromRank | None:
        data, numbers, _, _ = socket.recv_fds(self._connection, LARGEST_PACKET, 1)
        with closing(Descriptors(*numbers)):
            packet = FromRank.FromString(data) if data else None
            if packet and packet.HasField("page") and numbers:
                self.page.take(numbers[0])
        return packet

    def send(self, packet: ToRank, descriptors: Descriptors | None = None) -> None:
        descriptors = descriptors or Descriptors()
        if not self._is_open:
            descriptors.close()
            return
        self._queue.append((packet.SerializeToString(), descriptors))
        self._queued += len(descriptors.numbers)
        if len(self._queue) > _MOST_QUEUED:
            self.drop(f"the limit of {_MOST_QUEUED} packets")
        elif len(self._queue) == 1:
            self._write()

    def _on_room(self) -> None:
        self._loop.remove_writer(self._connection.fileno())
        self._write()

    def _write(self) -> None:
        if not self._is_open:
            return
        while self._queue:
            data, descriptors = self._queue[0]
            numbers = array.array("i", descriptors.numbers)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)] if numbers else []
            try:
                self._connection.sendmsg([data], rights)
            except BlockingIOError:
                self._loop.add_writer(self._connection.fileno(), self._on_room)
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
            descriptors.close()
            self._queue.popleft()

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self._loop.remove_reader(self._connection.fileno())
        self._loop.remove_writer(self._connection.fileno())
        self._connection.close()
        if self._process is not None:
            self._loop.remove_reader(self._process)
            os.close(self._process)
        while self._queue:
            self._queue.pop()[1].close()
        self._on_end(self)
        self.page.close()
