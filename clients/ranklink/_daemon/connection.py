"""A connection to the daemon: the attach socket, and gRPC calls that carry its token."""

import array
import fcntl
import math
import select
import socket
import termios
import time
from base64 import b64decode
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TypeVar
from urllib.parse import unquote

from google.protobuf.message import Message
from google.rpc import status_pb2

from ranklink import _native
from ranklink._async.background import Background
from ranklink._async.steps import Steps, pause, readable, run
from ranklink._daemon import private
from ranklink._daemon.grpc_client import Call, GrpcClient, Status
from ranklink._daemon.run_dirs import RunDir, is_served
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
from ranklink.v1.attach_pb2 import Attach, Attached, FromRank, Page, ToRank
from ranklink.v1.types_pb2 import Fault

Response = TypeVar("Response", bound=Message)

_VERSION = 1
_MAX_PACKET_BYTES = 65536
# For an older daemon, which does not send its setting.
_USUAL_NODE_TIMEOUT = 10.0
# A channel has at most this many paths, each with a socket.
_MAX_DESCRIPTORS = 8
_RETRY_PAUSE = 0.05
# A start fails while a private daemon that is exiting still holds its lock.
_MAX_FAILED_STARTS = 3
# The daemon enforces a call's deadline, since it can name the cause. Its answer takes a moment.
_ANSWER_GRACE = 2.0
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
    """A connection to one daemon process. After a restart, a `Session` takes a new one."""

    def __init__(
        self,
        run_dir: RunDir,
        attached: socket.socket,
        hello: Attached,
        background: Background | None,
    ) -> None:
        """With no `background`, the connection has a thread of its own until it closes."""
        self.run_dir = run_dir
        self.node = hello.node
        self.node_timeout = hello.node_timeout or _USUAL_NODE_TIMEOUT
        self.can_encrypt = hello.can_encrypt
        self.socket = attached
        self._own_thread = None
        if background is None:
            self._own_thread = background = Background()
        self._grpc = GrpcClient(background, run_dir.api, hello.token)

    def close(self) -> None:
        self._grpc.close()
        self.socket.close()
        if self._own_thread:
            self._own_thread.stop()

    def disown(self) -> None:
        """In a forked child, which must not keep its parent's connections open."""
        self._grpc.disown()
        self.socket.close()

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
        call = self._start(request)
        try:
            if not (yield from call.changes.until(lambda: call.is_over, deadline + grace)):
                raise daemon_down(self.run_dir, "does not answer; it may be stopped or overloaded")
        finally:
            self._grpc.finish(call)
        self._check(call)
        return answer.FromString(call.answers.pop())

    def stream(self, request: Message, answer: type[Response]) -> Iterator[Response]:
        """For the CLI. It waits for each answer without a deadline."""
        call = self._start(request)
        try:
            while run(call.changes.until(lambda: call.answers or call.is_over, math.inf)):
                if not call.answers:
                    break
                yield answer.FromString(call.answers.popleft())
        finally:
            self._grpc.finish(call)
        self._check(call)

    def _start(self, request: Message) -> Call:
        return self._grpc.start(_PATHS[request.DESCRIPTOR.name], request.SerializeToString())

    def _check(self, call: Call) -> None:
        if call.status != Status.OK:
            # The call may have reached a new daemon, whose refusal of the old lease means nothing.
            raise Disconnected() if self._has_hung_up() else _error_of(call)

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


def daemon_down(run_dir: RunDir, problem: str) -> Timeout:
    return Timeout(f"the daemon in {run_dir.path} {problem}", cause=Cause.DAEMON_DOWN)


def connect(
    run_dir: RunDir,
    deadline: float,
    background: Background | None = None,
    attach: Attach | None = None,
) -> Steps[Daemon]:
    """Waits for the daemon, and starts it if it is private. `attach` lists a rank's drivers."""
    failed_starts = 0
    while not (daemon := (yield from try_connect(run_dir, deadline, background, attach))):
        if run_dir.is_private:
            problem = yield from private.start(run_dir, deadline)
            failed_starts += bool(problem)
            if failed_starts == _MAX_FAILED_STARTS:
                raise Unavailable(f"cannot start a private daemon: {problem}")
            if is_served(run_dir):
                continue
        if time.monotonic() >= deadline:
            raise daemon_down(run_dir, f"is not running; start it with `{run_dir.start_command}`")
        yield from pause(_RETRY_PAUSE)
    return daemon


def try_connect(
    run_dir: RunDir,
    deadline: float,
    background: Background | None = None,
    attach: Attach | None = None,
) -> Steps[Daemon | None]:
    """None if no daemon is listening."""
    with ExitStack() as stack:
        attached = _dial(run_dir)
        if attached is None:
            return None
        stack.enter_context(attached)
        try:
            hello = FromRank(attach=attach)
            hello.attach.version = _VERSION
            attached.send(hello.SerializeToString(), socket.MSG_NOSIGNAL)
            while not (received := _receive(attached)):
                if not (yield from readable(attached.fileno(), deadline + _ANSWER_GRACE)):
                    raise daemon_down(run_dir, "does not answer; it may be stopped or overloaded")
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
    return Daemon(run_dir, attached, answer.attached, background)


def _dial(run_dir: RunDir) -> socket.socket | None:
    with ExitStack() as stack:
        try:
            kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
            attached = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
            attached.setblocking(False)
            attached.connect(bytes(run_dir.attach))
        except (FileNotFoundError, ConnectionRefusedError, BlockingIOError):
            return None
        except PermissionError:
            raise PermissionDenied(
                f"this user may not open {run_dir.attach}; ask for access to that directory, "
                "or name another in RANKLINK_RUN_DIR"
            ) from None
        except OSError as error:
            raise Unavailable(f"cannot open {run_dir.attach}: {error.strerror}") from None
        stack.pop_all()
    return attached


def _receive(attached: socket.socket) -> tuple[ToRank, list[_native.Descriptor]] | None:
    numbers = array.array("i")
    room = socket.CMSG_SPACE(_MAX_DESCRIPTORS * numbers.itemsize)
    try:
        # Not socket.recv_fds, which drops its flags.
        data, rights, _, _ = attached.recvmsg(_MAX_PACKET_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    except BlockingIOError:
        return None
    except OSError:
        raise Disconnected from None
    if not data:
        raise Disconnected
    for _, _, packed in rights:
        numbers.frombytes(packed)
    return ToRank.FromString(data), [_native.Descriptor(number) for number in numbers]


def _error_of(call: Call) -> Exception:
    # gRPC leaves out base64's padding.
    details = b64decode(call.headers.get("grpc-status-details-bin", "") + "==")
    fault = Fault()
    if any(detail.Unpack(fault) for detail in status_pb2.Status.FromString(details).details):
        return Error.from_fault(fault)
    if call.status in (Status.UNAVAILABLE, Status.CANCELLED):
        return Disconnected()
    text = unquote(call.headers.get("grpc-message", ""))
    if call.status == Status.RESOURCE_EXHAUSTED:
        return InvalidArgument(
            f"the request is past the daemon's max_message_bytes ({text}); "
            "split the batch, or ask the operator to raise that setting"
        )
    return Unavailable(f"the daemon cannot serve this call: gRPC status {call.status}: {text}")
