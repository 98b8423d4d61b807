"""A connection to the daemon: the attach socket, and gRPC calls that carry its token."""

import array
import fcntl
import select
import socket
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, TypeVar
from urllib.parse import quote

import grpc
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status

from ranklink import _native, _place
from ranklink._place import Place
from ranklink._steps import Signal, Steps, pause, readable, until_set
from ranklink.errors import (
    Cause,
    Error,
    InvalidArgument,
    Mismatch,
    PermissionDenied,
    Timeout,
    Unavailable,
)
from ranklink.v1 import channel_pb2, job_pb2, node_pb2, topology_pb2
from ranklink.v1.attach_pb2 import Attach, FromRank, Page, ToRank
from ranklink.v1.types_pb2 import Fault

Response = TypeVar("Response", bound=Message)

_VERSION = 1
_LARGEST_PACKET = 65536
# A socket for each rail.
_MOST_DESCRIPTORS = 8
_RETRY_PAUSE = 0.05
# A private daemon that is on its way out holds the lock for a moment.
_MOST_FAILED_STARTS = 3
# The daemon keeps a call's deadline, since it can say why it passed. This allows for its answer.
_ANSWER_GRACE = 2.0
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", 1 << 16),
    ("grpc.enable_http_proxy", 0),
    # A shared connection would carry its back-off over to a daemon that has restarted.
    ("grpc.use_local_subchannel_pool", 1),
]
# Each RPC has a request type of its own.
_PATHS = {
    method.input_type.name: f"/{service.full_name}/{method.name}"
    for module in (channel_pb2, job_pb2, node_pb2, topology_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class Disconnected(Exception):
    """The daemon has gone. A call that was in flight may or may not have taken effect."""


class Daemon:
    def __init__(self, place: Place, attached: socket.socket, token: str, node: str) -> None:
        self.place = place
        self.node = node
        self.socket = attached
        self._in_flight: set[Signal] = set()
        self._metadata = (("ranklink-token", token),)
        self._channel = grpc.insecure_channel(f"unix:{quote(bytes(place.api))}", _OPTIONS)

    def close(self) -> None:
        self._channel.close()
        self.socket.close()
        # gRPC may never run the callbacks of calls that a close cuts short.
        for answered in self._in_flight.copy():
            answered.set()

    def call(
        self,
        request: Message,
        answer: type[Response],
        deadline: float,
        grace: float = _ANSWER_GRACE,
    ) -> Steps[Response]:
        """Raises the daemon's Error, or Disconnected. An interruption cancels the call."""
        left = max(deadline - time.monotonic(), 0)
        if "timeout" in request.DESCRIPTOR.fields_by_name:
            setattr(request, "timeout", left)  # noqa: B010
        try:
            method = self._channel.unary_unary(
                _PATHS[request.DESCRIPTOR.name], type(request).SerializeToString, answer.FromString
            )
            if not _can_start_threads():
                return method(request, metadata=self._metadata, timeout=left + grace)
            future = method.future(request, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._error_of(error) from None
        except ValueError:
            raise Disconnected from None  # The channel is closed.
        answered = Signal()
        try:
            self._in_flight.add(answered)
            future.add_done_callback(lambda _: answered.set())
            if future.done():
                answered.set()
            if not (yield from until_set(answered, deadline + grace)):
                raise daemon_down(self.place, "does not answer; it may be stopped or overloaded")
        finally:
            self._in_flight.discard(answered)
            future.cancel()
        if future.code() is not grpc.StatusCode.OK:
            raise self._error_of(future)
        return future.result()

    def stream(self, request: Message, answer: type[Response]) -> Iterator[Response]:
        """For the CLI: a rank keeps no stream open, as that makes fork() log warnings."""
        method = self._channel.unary_stream(
            _PATHS[request.DESCRIPTOR.name], type(request).SerializeToString, answer.FromString
        )
        try:
            yield from method(request, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._error_of(error) from None

    def _error_of(self, call: Any) -> Exception:
        # gRPC reconnects by itself, and a new daemon's refusal of the old lease means nothing.
        return Disconnected() if self._has_hung_up() else _error_of(call)

    def _has_hung_up(self) -> bool:
        poller = select.poll()
        try:
            poller.register(self.socket, select.POLLRDHUP)
        except ValueError:
            return True
        return bool(poller.poll(0))

    def tell(self, packet: FromRank, *descriptors: int) -> bool:
        """False if the socket is full, or the daemon has gone."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        with suppress(OSError):
            self.socket.sendmsg([packet.SerializeToString()], rights, socket.MSG_NOSIGNAL)
            return True
        return False

    def show_page(self, recorder: _native.Recorder) -> None:
        self.tell(FromRank(page=Page()), recorder.fileno())

    def has_packets(self) -> bool:
        try:
            return any(fcntl.ioctl(self.socket, termios.FIONREAD, bytes(4)))
        except (OSError, ValueError):
            return False

    def receive(self) -> tuple[ToRank, list[_native.Descriptor]] | None:
        """The next packet, if one is waiting. Raises Disconnected."""
        return _receive(self.socket)


def _can_start_threads() -> bool:
    """A gRPC future needs a thread, and Python 3.12.0 to 3.12.2 start none in atexit handlers."""
    if not threading.main_thread().is_alive():
        try:
            threading.Thread().start()
        except RuntimeError:
            return False
    return True


def daemon_down(place: Place, problem: str) -> Timeout:
    return Timeout(f"the daemon in {place.directory} {problem}", cause=Cause.DAEMON_DOWN)


def connect(place: Place, deadline: float) -> Steps[Daemon]:
    """Waits for the daemon, and starts it if it is private."""
    failed_starts = 0
    while not (daemon := (yield from try_connect(place, deadline))):
        if place.is_private:
            problem = yield from _place.start_private(place, lambda: _is_up(place), deadline)
            failed_starts += bool(problem)
            if failed_starts == _MOST_FAILED_STARTS:
                raise Unavailable(f"cannot start a private daemon: {problem}")
            if _is_up(place):
                continue
        if time.monotonic() >= deadline:
            raise daemon_down(
                place, f"is not running; start it with `ranklinkd --run-dir {place.directory}`"
            )
        yield from pause(_RETRY_PAUSE)
    return daemon


def try_connect(place: Place, deadline: float) -> Steps[Daemon | None]:
    with ExitStack() as stack:
        attached = _dial(place)
        if attached is None:
            return None
        stack.enter_context(attached)
        try:
            hello = FromRank(attach=Attach(version=_VERSION, drives_rdma=True))
            attached.send(hello.SerializeToString(), socket.MSG_NOSIGNAL)
            while not (received := _receive(attached)):
                if not (yield from readable(attached.fileno(), deadline + _ANSWER_GRACE)):
                    raise daemon_down(place, "does not answer; it may be stopped or overloaded")
        except (ConnectionError, Disconnected):
            return None
        answer, _ = received
        if answer.HasField("refused"):
            raise Error.from_fault(answer.refused)
        if answer.attached.version != _VERSION:
            raise Mismatch(
                f"attach version differs: the daemon speaks {answer.attached.version} and this "
                f"library {_VERSION}; upgrade the older of the two"
            )
        stack.pop_all()
    return Daemon(place, attached, answer.attached.token, answer.attached.node)


def _dial(place: Place) -> socket.socket | None:
    with ExitStack() as stack:
        try:
            kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
            attached = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
            attached.setblocking(False)
            attached.connect(bytes(place.attach))
        except (FileNotFoundError, ConnectionRefusedError, BlockingIOError):
            return None
        except PermissionError:
            raise PermissionDenied(
                f"this user may not open {place.attach}; ask for access to that directory, "
                "or name another in RANKLINK_RUN_DIR"
            ) from None
        except OSError as error:
            raise Unavailable(f"cannot open {place.attach}: {error.strerror}") from None
        stack.pop_all()
    return attached


def _is_up(place: Place) -> bool:
    if attached := _dial(place):
        attached.close()
    return attached is not None


def _receive(attached: socket.socket) -> tuple[ToRank, list[_native.Descriptor]] | None:
    numbers = array.array("i")
    room = socket.CMSG_SPACE(_MOST_DESCRIPTORS * numbers.itemsize)
    try:
        # Not socket.recv_fds, which drops its flags.
        data, rights, _, _ = attached.recvmsg(_LARGEST_PACKET, room, socket.MSG_CMSG_CLOEXEC)
    except BlockingIOError:
        return None
    except OSError:
        raise Disconnected from None
    if not data:
        raise Disconnected
    for _, _, packed in rights:
        numbers.frombytes(packed)
    return ToRank.FromString(data), [_native.Descriptor(number) for number in numbers]


def _error_of(call: Any) -> Exception:
    for key, value in call.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            fault = Fault()
            if any(detail.Unpack(fault) for detail in Status.FromString(value).details):
                return Error.from_fault(fault)
    if call.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return Disconnected()
    if call.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return InvalidArgument(
            f"the request is past the daemon's max_message_bytes ({call.details()}); "
            "split the batch, or ask the operator to raise that setting"
        )
    return Unavailable(f"the daemon cannot serve this call: {call.code().name}: {call.details()}")
