"""Dials the paths of a channel besides its primary one. Any of them may be left out."""

import asyncio
import socket
import time
from contextlib import ExitStack

import structlog

from ranklink.errors import PermissionDenied
from ranklinkd.core.pairing import tickets
from ranklinkd.core.records.effects import Rail, Wire
from ranklinkd.core.records.values import Address
from ranklinkd.edges.network import sockets
from ranklinkd.edges.network.policy import Policy
from ranklinkd.peers import preamble

# A daemon that is busy with a large batch answers much later than its kernel does.
_ANSWER_PATIENCE = 5.0
# Finding a rail dead costs a channel seconds, so the next ones do not try it.
_SHUNNED_SECONDS = 60.0

_log = structlog.get_logger()


class Rails:
    def __init__(self, policy: Policy, connect_patience: float) -> None:
        self._policy = policy
        self._connect_patience = connect_patience
        self._shunned: dict[tuple[str, Address, str], float] = {}
        """Until when."""

    async def dial(self, wire: Wire, owner: ExitStack) -> dict[int, socket.socket]:
        """The rails that the peer's daemon has taken, by index. `owner` closes them."""
        now = time.monotonic()
        self._shunned = {rail: until for rail, until in self._shunned.items() if until > now}
        rails = [rail for rail in wire.rails if _name(rail) not in self._shunned]
        made = await asyncio.gather(*(self._dial(rail, wire.ticket, owner) for rail in rails))
        return {rail.index: each for rail, each in zip(rails, made, strict=True) if each}

    def forgive(self, wire: Wire) -> None:
        """For when the whole node is out of reach, which says nothing of its rails."""
        for rail in wire.rails:
            self._shunned.pop(_name(rail), None)

    async def _dial(self, rail: Rail, ticket: bytes, owner: ExitStack) -> socket.socket | None:
        taken = preamble.answer(rail.node, is_taken=True)
        try:
            self._policy.check_dial(rail.server)
            connection = owner.enter_context(
                await sockets.connect(rail.server, self._connect_patience, rail.client.host)
            )
            connection.send(
                preamble.pack(preamble.Purpose.RAIL, tickets.for_rail(ticket, rail.index))
            )
            async with asyncio.timeout(_ANSWER_PATIENCE):
                answer = await sockets.read(connection, len(taken))
        except ConnectionError as error:
            # This costs no wait, and a listener that was opened on demand may soon be back.
            _warn(rail, sockets.errno_text(error))
        except OSError as error:
            self._shun(rail, sockets.errno_text(error))
        except PermissionDenied as error:
            self._shun(rail, str(error))
        else:
            if answer == taken:
                return connection
            if answer != preamble.answer(rail.node, is_taken=False):
                self._shun(rail, f"what answers there is not the daemon of node {rail.node}")
        return None

    def _shun(self, rail: Rail, reason: str) -> None:
        if _name(rail) not in self._shunned:
            _warn(rail, reason)
        self._shunned[_name(rail)] = time.monotonic() + _SHUNNED_SECONDS


def _name(rail: Rail) -> tuple[str, Address, str]:
    return rail.client.host, rail.server, rail.node


def _warn(rail: Rail, reason: str) -> None:
    _log.warning(
        "leaving out a rail", local=rail.client.host, remote=str(rail.server), reason=reason
    )
