"""A gRPC client for api.sock, which runs on a background thread's loop.

grpcio would cost each rank a pool of threads, another for each call, and a state that does not
survive fork(). Only the loop touches the connection, so no interruption can leave it half changed.
"""

import logging
import socket
import struct
from collections import deque
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from ranklink._async.background import Background
from ranklink._async.steps import Changes

# Whether a message is compressed, and its length.
_PREFIX = struct.Struct(">?I")
# Answers are read as they come, so flow control need never hold one back.
_WINDOW = 1 << 30
_READ_BYTES = 1 << 16
_MAX_UNWRITTEN_BYTES = 1 << 20
_SMALL_BYTES = 8 << 10
# Checking headers would only cost time: ours are fixed, and the daemon is trusted.
_CONFIG = H2Configuration(
    header_encoding="latin-1",
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
)

# At DEBUG, hpack logs every header, including the token.
logging.getLogger("hpack").setLevel(logging.INFO)


class _Http(H2Connection):
    # h2 remembers ended calls to ignore their late frames. Its 65,536 would take over 10 MiB.
    MAX_CLOSED_STREAMS = 1024


class Status(IntEnum):
    """The gRPC codes that the client acts on when no Fault comes with them."""

    OK = 0
    CANCELLED = 1
    RESOURCE_EXHAUSTED = 8
    UNAVAILABLE = 14


class Call:
    """One RPC. The background thread fills it in, and announces each change."""

    def __init__(self, path: str, request: bytes) -> None:
        self.path = path
        self.unsent = memoryview(_PREFIX.pack(False, len(request)) + request)
        self.stream = 0
        self.answers: deque[bytes] = deque()
        self.headers: dict[str, str] = {}
        """Includes the trailers once the call is over."""
        self.is_over = False
        self.changes = Changes()
        self._partial = bytearray()

    @property
    def status(self) -> int:
        return int(self.headers.get("grpc-status", Status.UNAVAILABLE))

    def take(self, data: bytes) -> None:
        self._partial += data
        while len(self._partial) >= _PREFIX.size:
            end = _PREFIX.size + _PREFIX.unpack_from(self._partial)[1]
            if len(self._partial) < end:
                return
            self.answers.append(bytes(self._partial[_PREFIX.size : end]))
            del self._partial[:end]

    def end(self) -> None:
        self.is_over = True
        self.changes.announce()


class GrpcClient:
    """Calls share one connection. If it closes they end, and the next call connects again."""

    def __init__(self, background: Background, path: Path, token: str) -> None:
        self._background = background
        self._path = path
        self._token = token
        self._connection: _Connection | None = None
        self._is_closed = False
        self._waiting: set[Call] = set()

    def start(self, path: str, request: bytes) -> Call:
        """The caller must pass the result to `finish`."""
        self._waiting.add(call := Call(path, request))
        if self._is_closed or not self._background.call(self._start, call):
            call.end()
        return call

    def _start(self, call: Call) -> None:
        if call.is_over:
            return
        try:
            if not (self._connection and self._connection.is_open):
                self._connection = _Connection(self._background, self._path, self._token)
        except OSError:
            call.end()
        else:
            self._connection.start(call)

    def finish(self, call: Call) -> None:
        """Cancels the call if it is not over."""
        self._waiting.discard(call)
        if not call.is_over:
            self._background.call(self._cancel, call)

    def _cancel(self, call: Call) -> None:
        if self._connection:
            self._connection.cancel(call)

    def close(self) -> None:
        self._is_closed = True
        # If the loop has stopped, it may never have started some of these calls.
        for call in self._waiting.copy():
            call.end()
        if not self._background.call(self._hang_up):
            self._hang_up()

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()

    def disown(self) -> None:
        """In a forked child, which has no loop."""
        if self._connection:
            self._connection.socket.close()


class _Connection:
    def __init__(self, background: Background, path: Path, token: str) -> None:
        """Raises OSError."""
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.setblocking(False)
            self.socket.connect(bytes(path))
        except OSError:
            self.socket.close()
            raise
        self.is_open = True
        self._loop = background.loop
        self._headers = [
            (":method", "POST"),
            (":scheme", "http"),
            (":authority", "localhost"),
            ("te", "trailers"),
            ("content-type", "application/grpc"),
            ("ranklink-token", token),
        ]
        self._calls: dict[int, Call] = {}
        self._sending: deque[Call] = deque()
        self._unwritten = bytearray()
        self._is_blocked = False
        self._http = _Http(_CONFIG)
        self._http.local_settings = Settings(True, {SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW})
        self._http.initiate_connection()
        self._http.increment_flow_control_window(_WINDOW)
        self._loop.add_reader(self.socket.fileno(), self._read)

    def start(self, call: Call) -> None:
        try:
            call.stream = self._http.get_next_available_stream_id()
            headers = [(":path", call.path), *self._headers]
            if self._goes_at_once(call):
                headers.append(("ranklink-small", "1"))
            self._http.send_headers(call.stream, headers)
        except H2Error:
            call.end()
            self.close()
        else:
            self._calls[call.stream] = call
            self._sending.append(call)
            self._write()

    def _goes_at_once(self, call: Call) -> bool:
        """The daemon reads such a request ahead of its user's large ones."""
        room = min(_SMALL_BYTES, self._http.outbound_flow_control_window)
        return len(call.unsent) <= room and not (self._sending or self._unwritten)

    def cancel(self, call: Call) -> None:
        if self._calls.get(call.stream) is call:
            self._end(call.stream, is_whole=False)
            self._write()

    def _end(self, stream: int, *, is_whole: bool) -> None:
        if call := self._calls.pop(stream, None):
            if call.unsent:
                self._sending.remove(call)
            if call.unsent or not is_whole:
                # The daemon may have reset the stream first.
                with suppress(H2Error):
                    self._http.reset_stream(stream, ErrorCodes.CANCEL)
            call.end()

    def _read(self) -> None:
        try:
            if not (data := self.socket.recv(_READ_BYTES)):
                raise ConnectionResetError
            for event in self._http.receive_data(data):
                self._on_event(event)
        except BlockingIOError:
            return
        except (OSError, H2Error):
            self.close()
        else:
            self._write()

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.DataReceived():
                self._http.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                if call := self._calls.get(event.stream_id):
                    call.take(event.data)
                    if call.answers:
                        call.changes.announce()
            case events.ResponseReceived() | events.TrailersReceived():
                if call := self._calls.get(event.stream_id):
                    call.headers.update((str(name), str(value)) for name, value in event.headers)
            case events.StreamEnded() | events.StreamReset():
                self._end(event.stream_id, is_whole=True)
            case events.ConnectionTerminated():
                raise ConnectionResetError

    def _frame_requests(self) -> None:
        """Frames as much as flow control allows, and as the socket may soon take."""
        room = _MAX_UNWRITTEN_BYTES - len(self._unwritten)
        for call in list(self._sending):
            while size := min(
                len(call.unsent),
                room,
                max(self._http.local_flow_control_window(call.stream), 0),
                self._http.max_outbound_frame_size,
            ):
                part, call.unsent = bytes(call.unsent[:size]), call.unsent[size:]
                self._http.send_data(call.stream, part, end_stream=not call.unsent)
                room -= size
            if not call.unsent:
                self._sending.remove(call)

    def _write(self) -> None:
        try:
            while True:
                if len(self._unwritten) < _MAX_UNWRITTEN_BYTES:
                    self._frame_requests()
                self._unwritten += self._http.data_to_send()
                if not self._unwritten:
                    break
                del self._unwritten[: self.socket.send(self._unwritten, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            self._is_blocked = True
            self._loop.add_writer(self.socket.fileno(), self._write)
        except (OSError, H2Error):
            self.close()
        else:
            if self._is_blocked:
                self._is_blocked = False
                self._loop.remove_writer(self.socket.fileno())

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self.socket.fileno())
            self._loop.remove_writer(self.socket.fileno())
            self.socket.close()
        while self._calls:
            self._calls.popitem()[1].end()
