"""Dials a channel's paths again. Any of them will do, and those that fail are left out."""

import asyncio
import socket
from collections import defaultdict
from contextlib import ExitStack, suppress

from ranklink.errors import PermissionDenied
from ranklinkd.core.records.effects import Rail, Redial
from ranklinkd.core.records.events import Redialled
from ranklinkd.edges.channels import rails
from ranklinkd.edges.channels.descriptors import Descriptors
from ranklinkd.edges.network import sockets
from ranklinkd.edges.network.policy import Policy
from ranklinkd.edges.runtime.runner import Runner
from ranklinkd.edges.runtime.tasks import Tasks
from ranklinkd.peers import preamble

# A lost rail breaks all of a node's channels at once, and each dial holds descriptors.
_DIALS_PER_NODE = 32
# Time for the kernel to try twice. The ranks ask again, for as long as they can wait.
_CONNECT_TIMEOUT = 1.5
# Once one path has connected, another that takes this much longer has lost its packet.
_STRAGGLER_SECONDS = 0.1


class Redialler:
    def __init__(self, runner: Runner, tasks: Tasks, policy: Policy) -> None:
        self._runner = runner
        self._tasks = tasks
        self._policy = policy
        self._turns: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_DIALS_PER_NODE)
        )
        runner.on(Redial, self._on_redial)

    def _on_redial(self, effect: Redial) -> None:
        self._tasks.spawn(self._redial(effect))

    async def _redial(self, effect: Redial) -> None:
        async with self._turns[effect.rails[0].node]:
            with ExitStack() as stack:
                connected = await self._connect_all(effect.rails, stack)
                answers = await asyncio.gather(
                    *(_is_taken(each, rail, effect.ticket) for rail, each in connected)
                )
                taken = {
                    rail.index: each.detach()
                    for (rail, each), is_taken in zip(connected, answers, strict=True)
                    if is_taken
                }
        made = Descriptors(*taken.values())
        self._runner.submit(Redialled(effect.channel_id, effect.ticket, tuple(taken), made))

    async def _connect_all(
        self, paths: tuple[Rail, ...], owner: ExitStack
    ) -> list[tuple[Rail, socket.socket]]:
        loop, made = asyncio.get_running_loop(), {}

        async def connect(rail: Rail) -> None:
            with suppress(OSError, PermissionDenied):
                if rail.server.host != rail.client.host:
                    self._policy.check_dial(rail.server)
                connection = await sockets.connect(rail.server, _CONNECT_TIMEOUT, rail.client.host)
                made[rail.index] = owner.enter_context(connection)
                if len(made) == 1 and not stragglers.expired():
                    stragglers.reschedule(loop.time() + _STRAGGLER_SECONDS)

        with suppress(TimeoutError):
            async with asyncio.timeout(None) as stragglers, asyncio.TaskGroup() as group:
                for rail in paths:
                    group.create_task(connect(rail))
        return [(rail, made[rail.index]) for rail in paths if rail.index in made]


async def _is_taken(connection: socket.socket, rail: Rail, ticket: bytes) -> bool:
    try:
        answer = await rails.show_ticket(connection, rail, ticket)
    except OSError:
        return False
    return answer == preamble.answer(rail.node, is_taken=True)
