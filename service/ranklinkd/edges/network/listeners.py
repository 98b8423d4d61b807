"""The TCP listeners. Any of them takes both links and data connections, for every job."""

import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

from ranklink.errors import Unavailable
from ranklinkd.core.records.effects import CloseListener, OpenListener
from ranklinkd.core.records.events import ListenerOpened
from ranklinkd.core.records.values import Address
from ranklinkd.edges.network import sockets
from ranklinkd.edges.network.peer_links import PeerLinks
from ranklinkd.edges.network.policy import Policy
from ranklinkd.edges.network.unauthenticated import Unauthenticated
from ranklinkd.edges.runtime.rejections import Rejection
from ranklinkd.edges.runtime.runner import Runner
from ranklinkd.edges.runtime.tasks import Tasks
from ranklinkd.peers import preamble


class TcpListeners:
    def __init__(
        self,
        runner: Runner,
        tasks: Tasks,
        policy: Policy,
        unauthenticated: Unauthenticated,
        links: PeerLinks,
        on_data: Callable[[bytes, int], None],
        served: Iterable[socket.socket],
    ) -> None:
        """`on_data` gets the ticket of each data connection, and owns its descriptor."""
        self._on_data = on_data
        self._runner = runner
        self._tasks = tasks
        self._policy = policy
        self._unauthenticated = unauthenticated
        self._links = links
        self._acceptors = {
            Address(*listener.getsockname()[:2]): sockets.Acceptor(listener, self._on_connection)
            for listener in served
        }
        runner.on(OpenListener, self._open)
        runner.on(CloseListener, lambda effect: self._acceptors.pop(effect.address).close())

    def close(self) -> None:
        for acceptor in self._acceptors.values():
            acceptor.close()

    def _open(self, effect: OpenListener) -> None:
        try:
            listener = sockets.listen(effect.address)
        except Unavailable as error:
            self._runner.submit(ListenerOpened(effect.address, error))
        else:
            self._acceptors[effect.address] = sockets.Acceptor(listener, self._on_connection)
            self._runner.submit(ListenerOpened(effect.address, None))

    def _on_connection(self, connection: socket.socket) -> None:
        if ticket := self._peek_ticket(connection):
            self._on_data(ticket, connection.detach())
        else:
            self._tasks.spawn(self._read_preamble(connection))

    def _peek_ticket(self, connection: socket.socket) -> bytes | None:
        """Takes a data connection's ticket if it has arrived already, which saves a task."""
        with suppress(OSError, ValueError):
            purpose, ticket = preamble.unpack(connection.recv(preamble.SIZE, socket.MSG_PEEK))
            is_expected = purpose is preamble.Purpose.DATA and self._runner.node.expects(ticket)
            if is_expected and self._allows(connection, connection.getpeername()[0]):
                connection.recv(preamble.SIZE)
                return ticket
        return None

    def _allows(self, connection: socket.socket, origin: str) -> bool:
        # A connection from this host's own address is one of its own TCP channels.
        return self._policy.allows(origin) or origin == connection.getsockname()[0]

    async def _read_preamble(self, connection: socket.socket) -> None:
        with connection:
            origin = "unknown"
            try:
                origin = connection.getpeername()[0]
                if not self._allows(connection, origin):
                    self._unauthenticated.reject(
                        origin, Rejection.NETWORK, "it is not in allowed_networks"
                    )
                    return
                async with self._unauthenticated.wait(origin):
                    purpose, ticket = preamble.unpack(await sockets.read(connection, preamble.SIZE))
            except TimeoutError:
                return
            except (OSError, ValueError) as error:
                self._unauthenticated.reject(origin, Rejection.MALFORMED, str(error))
                return
            is_data = purpose in (preamble.Purpose.DATA, preamble.Purpose.RAIL)
            is_expected = self._runner.node.expects(ticket)
            if purpose is preamble.Purpose.RAIL:
                # The send fails only if the dialler has gone, and it then leaves this rail out.
                with suppress(OSError):
                    connection.send(preamble.answer(self._runner.node.name, is_taken=is_expected))
            if is_data and not is_expected:
                self._unauthenticated.reject(origin, Rejection.TICKET, "no channel has its ticket")
                return
            number = connection.detach()
        if is_data:
            self._on_data(ticket, number)
        else:
            is_check = purpose is preamble.Purpose.CHECK
            await self._links.answer(socket.socket(fileno=number), origin, is_check=is_check)
