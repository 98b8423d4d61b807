"""Listening, accepting and connecting, and socket errors as ranklink errors."""

import asyncio
import errno
import os
import select
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any, NoReturn

import structlog

from ranklink.errors import Cause, Error, Timeout, Unavailable
from ranklinkd.addresses import canonical_ip
from ranklinkd.core.records.values import Address
from ranklinkd.edges.host import interfaces

# A job's ranks all connect at once. The kernel caps this at net.core.somaxconn.
BACKLOG = 65535

# The delay before the next of a node's addresses is dialled too, as in RFC 8305.
_HEAD_START = 0.25
_ACCEPTS_PER_TURN = 16
_ACCEPT_PAUSE = 0.1
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_DEATHS = (errno.EBADF, errno.EINVAL, errno.ENOTSOCK)
_IP_BIND_ADDRESS_NO_PORT = 24

_log = structlog.get_logger()


class ListenerDied(Exception):
    """Raised in an event loop callback. The loop's exception handler marks the daemon unhealthy."""


class Acceptor:
    """Owns a listening socket, and gives each connection to `on_connection`."""

    def __init__(
        self,
        listener: socket.socket,
        on_connection: Callable[[socket.socket], None],
        name: str = "",
        per_turn: int = _ACCEPTS_PER_TURN,
    ) -> None:
        self._per_turn = per_turn
        self._listener = listener
        self._on_connection = on_connection
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        bound = listener.getsockname()
        self._name = name or str(
            Path(bound).name if isinstance(bound, str) else Address(*bound[:2])
        )
        listener.setblocking(False)
        self._resume()

    def _resume(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(self._per_turn):
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                self._check_open()
                return
            except OSError as error:
                if error.errno in _DEATHS:
                    self._die()
                if error.errno not in _SHORTAGES:
                    continue
                # The connection stays queued, so without a pause the loop would spin on it.
                _log.warning("cannot accept connections", reason=error.strerror)
                self._loop.remove_reader(self._listener.fileno())
                self._pause = self._loop.call_later(_ACCEPT_PAUSE, self._resume)
                return
            connection.setblocking(False)
            self._on_connection(connection)

    def _check_open(self) -> None:
        """A Unix listener that has been shut down stays readable, and accept reports nothing."""
        poller = select.poll()
        poller.register(self._listener, select.POLLRDHUP)
        if poller.poll(0):
            self._die()

    def _die(self) -> NoReturn:
        self._loop.remove_reader(self._listener.fileno())
        raise ListenerDied(f"the listener on {self._name} has died")

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _sockaddr(host: str, port: int) -> tuple[Any, ...]:
    """What `bind` and `connect` take. Only this longer form can carry an IPv6 zone."""
    if ":" not in host:
        return host, port
    return socket.getaddrinfo(host, port, flags=socket.AI_NUMERICHOST)[0][4]


def _local(host: str, port: int) -> tuple[Any, ...]:
    return _sockaddr(interfaces.with_zone(host), port)


def listen(address: Address) -> socket.socket:
    """Raises Unavailable."""
    try:
        return socket.create_server(_local(*address), family=_family(address.host), backlog=BACKLOG)
    except OSError as error:
        fix = {
            errno.EADDRINUSE: "; another daemon or program has that port, so choose another",
            errno.EADDRNOTAVAIL: "; choose an address that this host has",
        }.get(error.errno or 0, "")
        reason = errno_text(error)
        raise Unavailable(f"cannot listen on {address}: {reason}{fix}") from error


async def resolve(host: str) -> list[str]:
    """The IP addresses of a host name, or the address itself. Raises socket.gaierror."""
    if canonical_ip(host):
        return [host]
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


class NoSource(OSError):
    """The node has no address to connect from."""


def source_for(address: Address, served: Sequence[Address]) -> str | None:
    """Which of the node's own addresses to connect from, or None for any. Raises NoSource."""
    target = _ip(address.host)
    own = {
        _ip(each.host): each.host for each in served if _family(each.host) == _family(address.host)
    }
    if any(each.is_unspecified for each in own):
        return None
    usable = [each for each in own if target.is_loopback or not each.is_loopback]
    if not usable:
        raise NoSource("this node listens on no address that leads there")
    # Connecting a datagram socket looks the route up, and sends nothing.
    with suppress(OSError), socket.socket(_family(address.host), socket.SOCK_DGRAM) as probe:
        probe.connect(_sockaddr(*address))
        if (routed := _ip(probe.getsockname()[0])) in usable:
            return own[routed]
    return own[min(usable, key=lambda each: (int(each) ^ int(target)).bit_length())]


def _ip(host: str) -> IPv4Address | IPv6Address:
    return ip_address(host.partition("%")[0])


async def connect_from(
    served: Sequence[Address], address: Address, timeout: float
) -> socket.socket:
    return await connect(address, timeout, source_for(address, served))


async def connect(address: Address, timeout: float, source: str | None) -> socket.socket:
    """Raises OSError, of which TimeoutError is one."""
    connection = socket.socket(_family(address.host))
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if source:
            # Otherwise the port is chosen at bind, and cannot be shared between destinations.
            connection.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
            connection.bind(_local(source, 0))
        # A connection to this host completes at once, which the second call reports.
        peer = _sockaddr(*address)
        if (code := connection.connect_ex(peer)) == errno.EINPROGRESS:
            code = connection.connect_ex(peer)
        if code == errno.EALREADY:
            await _writable(connection, timeout)
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        connection.close()
        raise
    return connection


async def _writable(connection: socket.socket, timeout: float) -> None:
    loop, is_writable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_writer(connection.fileno(), is_writable.set)
    try:
        async with asyncio.timeout(timeout):
            await is_writable.wait()
    finally:
        loop.remove_writer(connection.fileno())


async def connect_first(
    served: Sequence[Address],
    addresses: Sequence[Address],
    timeout: float,
    failures: dict[Address, OSError],
) -> tuple[Address, socket.socket] | None:
    """Dials the addresses in turn, overlapping, and returns the first connection made.

    Each gets at least half of the time-out. `failures` receives the errors of the others.
    """
    loop = asyncio.get_running_loop()
    deadline, head_start = loop.time() + timeout, min(_HEAD_START, timeout / 2 / len(addresses))
    waiting = list(addresses)
    racing: dict[asyncio.Task[socket.socket], Address] = {}
    try:
        while waiting or racing:
            if waiting:
                address, left = waiting.pop(0), max(deadline - loop.time(), timeout / 2)
                racing[asyncio.create_task(connect_from(served, address, left))] = address
            done, _ = await asyncio.wait(
                racing, timeout=head_start if waiting else None, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                address = racing.pop(task)
                try:
                    return address, task.result()
                except OSError as error:
                    failures[address] = error
        return None
    finally:
        for task in racing:
            task.cancel()
            task.add_done_callback(_close_result)


def _close_result(task: asyncio.Task[socket.socket]) -> None:
    if not task.cancelled() and not task.exception():
        task.result().close()


async def read(connection: socket.socket, size: int) -> bytes:
    """Returns less at the end of the stream. Never reads ahead: what follows is for a rank."""
    loop, data = asyncio.get_running_loop(), b""
    while len(data) < size and (part := await loop.sock_recv(connection, size - len(data))):
        data += part
    return data


def unreachable(address: Address, error: OSError) -> Error:
    """The cause is daemon_down if the host refused the connection, and otherwise link_down."""
    if error.errno in _SHORTAGES:
        return shortage(f"connect to {address}", error)
    if isinstance(error, ConnectionError):
        message = f"no daemon is listening at {address}; start ranklinkd on that node"
        return Timeout(message, cause=Cause.DAEMON_DOWN)
    fix = (
        "add one to its --listen"
        if isinstance(error, NoSource)
        else "check the network and firewall"
    )
    message = f"{address} is out of reach ({errno_text(error)}); {fix}"
    return Timeout(message, cause=Cause.LINK_DOWN)


def shortage(action: str, error: OSError) -> Unavailable:
    fix = "raise its limit on open files, or destroy channels that are not needed"
    if error.errno == errno.EFBIG:
        fix = "raise its limit on file size (`ulimit -f`)"
    return Unavailable(f"the daemon cannot {action}: {errno_text(error)}; {fix}")


def errno_text(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "this host has no such interface"
    return os.strerror(error.errno) if error.errno else str(error) or "no answer"
