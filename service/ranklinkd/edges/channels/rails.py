"""Dials the paths of a channel besides its primary one. Any of them may be left out."""

import asyncio
import socket
import time
from contextlib import ExitStack

import structlog

from ranklink.errors import PermissionDenied
from ranklinkd.core.pairing import tickets
from ranklinkd.core.records.effects import Connect, Rail
from ranklinkd.core.records.values import Address
from ranklinkd.edges.network import sockets
from ranklinkd.edges.network.policy import Policy
from ranklinkd.peers import preamble

# A daemon that is busy with a large batch answers much later than its kernel does.
_ANSWER_TIMEOUT = 5.0
# Finding a rail dead costs a channel seconds, so later channels skip it for a while.
_SKIP_SECONDS = 60.0

_log = structlog.get_logger()


class Rails:
    def __init__(self, policy: Policy, connect_timeout: float) -> None:
        self._policy = policy
        self._connect_timeout = connect_timeout
        self._skipped: dict[tuple[str, Address, str], float] = {}
        """The rails that have failed, each with the time at which to try it again."""

    async def dial(self, effect: Connect, owner: ExitStack) -> dict[int, socket.socket]:
        """The rails that the peer's daemon has accepted, by index. `owner` closes them."""
        now = time.monotonic()
        self._skipped = {rail: until for rail, until in self._skipped.items() if until > now}
        rails = [rail for rail in effect.rails if _key(rail) not in self._skipped]
        made = await asyncio.gather(*(self._dial(rail, effect.ticket, owner) for rail in rails))
        return {rail.index: each for rail, each in zip(rails, made, strict=True) if each}

    def retry_soon(self, effect: Connect) -> None:
        """Forgets the rails' failures, which meant nothing if the whole node was out of reach."""
        for rail in effect.rails:
            self._skipped.pop(_key(rail), None)

    async def _dial(self, rail: Rail, ticket: bytes, owner: ExitStack) -> socket.socket | None:
        taken = preamble.answer(rail.node, is_taken=True)
        try:
            self._policy.check_dial(rail.server)
            connection = owner.enter_context(
                await sockets.connect(rail.server, self._connect_timeout, rail.client.host)
            )
            answer = await show_ticket(connection, rail, ticket)
        except ConnectionError as error:
            # This costs no wait, and a listener that was opened on demand may soon be back.
            _warn(rail, sockets.errno_text(error))
        except OSError as error:
            self._skip(rail, sockets.errno_text(error))
        except PermissionDenied as error:
            self._skip(rail, str(error))
        else:
            if answer == taken:
                return connection
            if answer != preamble.answer(rail.node, is_taken=False):
                self._skip(rail, f"what answers there is not the daemon of node {rail.node}")
        return None

    def _skip(self, rail: Rail, reason: str) -> None:
        if _key(rail) not in self._skipped:
            _warn(rail, reason)
        self._skipped[_key(rail)] = time.monotonic() + _SKIP_SECONDS


async def show_ticket(connection: socket.socket, rail: Rail, ticket: bytes) -> bytes:
    """Takes the channel's ticket, and returns the listener's answer. Raises OSError."""
    connection.send(preamble.pack(preamble.Purpose.RAIL, tickets.for_rail(ticket, rail.index)))
    async with asyncio.timeout(_ANSWER_TIMEOUT):
        return await sockets.read(connection, preamble.ANSWER_SIZE)


def _key(rail: Rail) -> tuple[str, Address, str]:
    return rail.client.host, rail.server, rail.node


def _warn(rail: Rail, reason: str) -> None:
    _log.warning(
        "leaving out a rail", local=rail.client.host, remote=str(rail.server), reason=reason
    )
